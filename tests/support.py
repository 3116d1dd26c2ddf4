"""Running trainkit as users do, and the plain PyTorch that it is compared with."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import trainkit

ROOT = Path(__file__).parents[1]


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the project")
    return path


def trainkit_command(*words):
    return [sys.executable, "-m", "trainkit", *map(str, words)]


def cli(*words, fails=False):
    done = subprocess.run(trainkit_command(*words), capture_output=True, text=True, timeout=400)
    assert (done.returncode != 0) == fails, done.stdout + done.stderr
    return done


def start(*words):
    return subprocess.Popen(trainkit_command(*words), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def refusal(*words, **objects):
    with pytest.raises(trainkit.TrainkitError) as caught:
        trainkit.run(*words, **objects)
    return str(caught.value)


def weights(run):
    """A run's last weights, through `export` and the safetensors library."""
    with tempfile.TemporaryDirectory() as folder:
        load = run["folder"] if isinstance(run, dict) else run
        trainkit.run("command=export", f"checkpoint.load={load}", f"output={folder}/w.safetensors")
        return {name: each.clone() for name, each in load_file(f"{folder}/w.safetensors").items()}


def lines(run):
    folder = run["folder"] if isinstance(run, dict) else run
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def logged(run, key):
    return [line[key] for line in lines(run) if key in line]


def plan_of(run):
    return json.loads(Path(run["folder"], "plan.json").read_text())


def on_cpu(model):
    return {name: each.cpu() for name, each in model.state_dict().items()}


def close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def in_backward(hook):
    """A forward hook by which each backward pass calls `hook` when it reaches the module's output."""

    def register(module, inputs, output):
        if output.requires_grad:
            output.register_hook(hook)

    return register


def plain_loop(model, dataset, optimizers, loss, batch_size, epochs=1, clip=None, schedulers=()):
    """Returns the loss of each step."""
    losses = []
    for _ in range(epochs):
        for batch in torch.utils.data.DataLoader(dataset, batch_size, generator=torch.Generator()):
            model.zero_grad()
            value = loss(model, batch)
            value.backward()
            if clip:
                grads = [each.grad for each in model.parameters() if each.grad is not None]
                norm = torch.stack([each.to_dense().norm() for each in grads]).norm()
                for each in grads:
                    each.mul_((clip / (norm + 1e-6)).clamp(max=1))
            for each in (*optimizers, *schedulers):
                each.step()
            losses.append(value.item())
    return losses


SGD = "optimizer={_target_:torch.optim.SGD,lr:0.1}", "data.batch_size=8", "data.shuffle=false"
DDP = "parallel.mode=ddp", "parallel.processes=2", "parallel.timeout=60"


def like_plain(make, data, *words, own_loss=False, tolerance=1e-5):
    """Train one model with trainkit and one in a plain loop, by SGD on the squared error, and compare them."""
    torch.manual_seed(0)
    model = make()
    trainkit.run(*SGD, *["task.loss=torch.nn.MSELoss"] * (not own_loss), *words, model=model, train=data)
    torch.manual_seed(0)
    plain = make()

    def loss(model, batch):
        return model(*batch) if own_loss else torch.nn.functional.mse_loss(model(batch[0]), batch[1])

    plain_loop(plain, data, [torch.optim.SGD(plain.parameters(), 0.1)], loss, 8)
    close(on_cpu(model), on_cpu(plain), tolerance)
    return model


def warnings_of(run):
    return "\n".join(line for line in Path(run["folder"], "trainkit.log").read_text().splitlines() if "WARNING" in line)

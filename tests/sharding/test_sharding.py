"""Sharded training against a plain loop, and what it refuses."""

import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import ids, seeded, vectors
from support import DDP, SGD, close, on_cpu, plain_loop, plan_of, weights
from torch import nn
from torch.distributed.fsdp import FSDPModule

import trainkit

MSE = "task.loss=torch.nn.MSELoss"
SHARD = *DDP, "parallel.shard=auto"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(width, 7), nn.Linear(7, width), nn.LayerNorm(width)
        self.gain, self.row = nn.Parameter(torch.ones(())), nn.Parameter(torch.full((1, width), 0.1))

    def forward(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).tanh()) + self.row


class Tower(nn.Module):
    """Its widths divide by neither 2 nor 3, and some weights have fewer rows than there are processes."""

    def __init__(self, width=5):
        super().__init__()
        self.first, self.last = nn.Linear(4, width), nn.Linear(width, 1)
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def plainly(make, data, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1), **options):
    model = seeded(make)
    plain_loop(model, data, [optimizer(model.parameters())], squared_error, 8, **options)
    return on_cpu(model)


def trained(make, data, *words):
    model = seeded(make)
    trainkit.run(*SGD, MSE, *SHARD, *words, model=model, train=data)
    return on_cpu(model)


def tied():
    model = Tower()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    return model


def shared_and_frozen():
    model = Tower()
    model.blocks[2] = model.blocks[0]
    model.blocks[1].requires_grad_(False).down.bias.requires_grad_()
    return model


def in_place():
    layers = nn.Linear(2, 3), nn.ReLU(inplace=True), nn.Linear(3, 3), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(6, 1)
    return nn.Sequential(nn.Unflatten(1, (2, 2)), *layers)


class Experts(Block):
    def __init__(self, width):
        super().__init__(width)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(9))

    def forward(self, x):
        return torch.stack([self.experts[int(row.argmax())](row) for row in x])


def branching():
    model = Tower()
    model.blocks[1] = Experts(5)
    return model


CASES = {
    "plain": (Tower, ()),
    "micro-batches": (Tower, ("trainer.micro_batches=3",)),
    "recomputed": (Tower, ("trainer.recompute=[blocks.*]",)),
    "a tie across blocks": (tied, ()),
    "a tie within the model": (tied, ("parallel.shard=['',blocks.1]",)),
    "shared and frozen": (shared_and_frozen, ()),
    "views, changed in place": (in_place, ()),
}


@pytest.mark.parametrize("name", CASES)
def test_uneven_and_empty_shares_with_clipping(name, two_ranks):
    make, words = CASES[name]
    found = two_ranks(lambda: trained(make, vectors(17), "trainer.clip_norm=0.5", *words))
    close(found, plainly(make, vectors(17), clip=0.5))


def test_branches_within_a_module_leave_unused_weights_alone(two_ranks):
    if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        with pytest.raises(trainkit.TrainkitError, match="different paths"):
            two_ranks(lambda: trained(branching, vectors(17)))
        return
    found = two_ranks(lambda: trained(branching, vectors(17), "optimizer.weight_decay=0.1"))
    close(found, plainly(branching, vectors(17), functools.partial(torch.optim.SGD, lr=0.1, weight_decay=0.1)))


class Signs(torch.optim.Optimizer):
    def __init__(self, parameters, lr, by_norm=False):
        super().__init__(parameters, {"lr": lr, "by_norm": by_norm})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for each in group["params"]:
                mean = self.state[each].setdefault("mean", torch.zeros_like(each)).lerp_(each.grad, 0.5)
                each -= group["lr"] * (mean / mean.norm() if group["by_norm"] else mean.tanh())


def matrices():
    return nn.Sequential(*(nn.Linear(*sizes, bias=False) for sizes in [(4, 5), (5, 5), (5, 1)]))


def built(name, *words):
    config = (
        f"model=test_sharding.{name}",
        "data.train={_target_:models.vectors,count:41}",
        "data.val={_target_:models.vectors,count:9}",
    )
    return trainkit.run(*SGD, MSE, *config, "hydra.run.dir=run", "checkpoint.load=auto", *words)


@pytest.mark.parametrize(
    ("name", "kind", "tolerance"),
    [
        ("Tower", torch.optim.AdamW, 1e-6),
        ("Tower", torch.optim.Adafactor, 1e-6),
        ("Tower", Signs, 1e-6),
        ("matrices", torch.optim.Muon, 1e-3),
    ],
)
def test_on_two_then_one_then_three_processes(name, kind, tolerance, ranks):
    path = "test_sharding" if kind is Signs else "torch.optim"
    optimizer = f"optimizer={{_target_:{path}.{kind.__name__},lr:0.01}}"
    ranks[2](lambda: built(name, optimizer, *SHARD, "trainer.max_steps=2"))
    built(name, optimizer, "trainer.max_steps=3")
    run = ranks[3](lambda: built(name, optimizer, *SHARD, "parallel.processes=3", "trainer.max_steps=4"))
    run = ranks[2](lambda: built(name, optimizer, *SHARD))
    close(weights(run), plainly(globals()[name], vectors(41), functools.partial(kind, lr=0.01)), tolerance)


def test_the_average_is_scored_resumed_and_exported(two_ranks):
    ema = "trainer.ema={decay:0.6}"
    expected = built("Tower", ema, "hydra.run.dir=plain")
    two_ranks(lambda: built("Tower", ema, *SHARD, "trainer.max_steps=3"))
    run = two_ranks(lambda: built("Tower", ema, *SHARD))
    close((weights(run), run["metrics"]["val/loss"]), (weights(expected), expected["metrics"]["val/loss"]))


def wide():
    return nn.Sequential(
        nn.Linear(4, 200), nn.Linear(200, 200).double().float(), nn.Linear(200, 200), nn.Linear(200, 1)
    )


def test_weights_that_only_the_first_process_has_filled(two_ranks):
    words = "optimizer.lr=0.001", "trainer.freeze=['2']"
    run = two_ranks(lambda: built("wide", *words, *DDP, "parallel.shard=['1']"))
    close(weights(run), weights(built("wide", *words, "hydra.run.dir=plain")))


def test_frozen_weights_are_saved_once(two_ranks, tmp_path):
    words = "optimizer.lr=0.001", "trainer.freeze=['1','2']", "checkpoint.every=3"
    two_ranks(lambda: built("wide", *words, *SHARD))
    first, last = (sum(each.stat().st_size for each in tmp_path.glob(f"run/*/step-*{step}/*")) for step in (3, 6))
    assert last < 100_000 < 320_000 < first


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.02), ("fp16", 0.003)])
def test_mixed_precision(precision, tolerance, two_ranks):
    run = two_ranks(lambda: built("Tower", *SHARD, f"trainer.precision={precision}"))
    close(weights(run), weights(built("Tower", f"trainer.precision={precision}", "hydra.run.dir=plain")), tolerance)


def on_a_table():
    return nn.Sequential(nn.Embedding(10, 4), Tower())


@pytest.mark.parametrize(
    "words", [(), ("simulate.devices=2", "placement={default:cuda:0,0:cpu}")], ids=["host", "cards"]
)
def test_a_tower_on_a_table(words, two_ranks):
    def train():
        words_ = *SGD, MSE, *SHARD, "tables={modules:['0'],optimizer:sgd,lr:0.1}", "trainer.clip_norm=0.5", *words
        return trainkit.run(*words_, model=seeded(on_a_table), train=ids(17), val=ids(9))

    close(weights(two_ranks(train)), plainly(on_a_table, ids(17), clip=0.5))


def test_scoring_above_a_cached_table(two_ranks):
    def score(*words):
        words = *SGD, MSE, "command=evaluate", "tables.modules=['0']", *words
        return trainkit.run(*words, model=seeded(on_a_table), val=ids(17))["metrics"]

    on_cards = "simulate.devices=2", "simulate.strict=true", "placement=cuda:0", "offload.0=weights"
    assert two_ranks(lambda: score(*SHARD, *on_cards)) == pytest.approx(score())


class Thaws:
    def on_step(self, run):
        if run.step == 2:
            run.model.requires_grad_(True)
            run.optimizer.add_param_group({"params": list(run.model.blocks[1].parameters()), "lr": 0.03})


def test_unfreezing_across_a_resume(two_ranks):
    words = "optimizer.momentum=0.9", "trainer.freeze=[blocks.1,blocks.2]", "callbacks.thaw=test_sharding.Thaws"
    two_ranks(lambda: built("Tower", *words, *SHARD, "trainer.max_steps=4"))
    run = two_ranks(lambda: built("Tower", *words, *SHARD))
    close(weights(run), weights(built("Tower", *words, "hydra.run.dir=plain")))


def test_a_given_model_is_whole_afterwards_and_can_be_sharded_again(two_ranks):
    def twice():
        model = seeded(Tower)
        for _ in range(2):
            trainkit.run(*SGD, MSE, *SHARD, model=model, train=vectors(17))
        return model

    model = two_ranks(twice)
    assert type(model.blocks[0]) is Block
    close(on_cpu(model), plainly(Tower, vectors(17), epochs=2))


def test_a_lightning_module_that_clips(two_ranks):
    def train(*words):
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.tower = Tower()

            def training_step(self, batch, batch_idx):
                return squared_error(self.tower, batch)

            def configure_optimizers(self):
                return torch.optim.Adagrad(self.parameters(), 0.05, initial_accumulator_value=0.1)

            def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
                self.clip_gradients(optimizer, 0.3)

        model = seeded(Module)
        trainkit.run(*SGD[1:], *words, model=model, train=vectors(17))
        return on_cpu(model)

    close(two_ranks(lambda: train(*SHARD)), train())


def test_check_agrees(two_ranks):
    words = "command=check", "checkpoint.load=null", "trainer.clip_norm=0.5", "optimizer=torch.optim.AdamW"
    assert two_ranks(lambda: built("Tower", *words, *SHARD))["differences"]["gradient"] < 1e-4


def test_the_plan_counts_a_share():
    def planned(*words):
        words = "command=plan", "checkpoint.load=null", *DDP, "parallel.processes=4", *words
        return plan_of(built("wide", *words))["memory"]["cpu"]["parameters"]

    assert planned("parallel.shard=auto") == pytest.approx(planned() / 4, rel=0.01)


class Strays(Tower):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        rank, x = dist.get_rank() if dist.is_initialized() else 0, self.first(x)
        if self.how == "reads":
            return self.last(x @ self.blocks[0].up.weight[:5])
        if self.how == "differentiates":
            return self.last(torch.autograd.grad(self.blocks[0](x).sum(), x, create_graph=True)[0])
        if self.how == "writes":
            self.blocks[0].row.data += 1
        for block in {"swaps": [self.blocks[rank]], "skips": self.blocks[: 2 - rank]}.get(self.how, self.blocks):
            x = block(x)
        return self.last(x)


def penalised(model, batch):
    return squared_error(model, batch) + model.blocks[0].row.square().sum().full_tensor()


class Peeks:
    def on_validate(self, run):
        if run.rank == 0:
            run.model(torch.ones(1, 4))


@pytest.mark.parametrize(
    ("make", "words", "expected"),
    [
        (lambda: Strays("swaps"), (), "rank 0 is at blocks.0, rank 1 is at blocks.1"),
        (lambda: Strays("skips"), (), "rank 0 is at blocks.1, rank 1 is at the loss"),
        (lambda: Strays("reads"), (), r"test_sharding.py:\d+, is used outside a call of its module"),
        (lambda: Strays("differentiates"), (), "takes a derivative through blocks.0"),
        (lambda: Strays("writes"), (), "on blocks.0.row, since the forward pass changes it"),
        (Tower, ("task.step=test_sharding.penalised", "task.weight=rows"), "blocks.0.row is used outside a call"),
        (Tower, ("callbacks.peek=test_sharding.Peeks", "data.val=0.2"), "rank 1 is at the end of a callback"),
        (Tower, ("optimizer={_target_:test_sharding.Signs,lr:0.1,by_norm:true}",), "Signs needs more than"),
        (Tower, ("optimizer=torch.optim.LBFGS",), "LBFGS needs more than"),
    ],
)
def test_what_would_be_wrong_is_stopped(make, words, expected, two_ranks):
    with pytest.raises(trainkit.TrainkitError, match=expected):
        two_ranks(lambda: trained(make, vectors(), *words))


class BeforeStep:
    def __init__(self, work):
        self.work = work

    def on_start(self, run):
        def hook(optimizer, args, kwargs):
            self.work(run, optimizer.param_groups[0]["params"])

        run.optimizer.register_step_pre_hook(hook)


def hooked(work, *words):
    model, callbacks = seeded(Tower), {"hook": BeforeStep(work)}
    trainkit.run(*SGD, MSE, "optimizer.momentum=0.9", *words, model=model, train=vectors(17), callbacks=callbacks)
    return on_cpu(model)


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda run, own: nn.utils.clip_grad_norm_(own, 0.1), "calls .*norm on what the optimizer has of blocks.0"),
        (lambda run, own: [each.data.abs().max() for each in own], "calls abs on what the optimizer has"),
        (lambda run, own: [each["momentum_buffer"].sum() for each in run.optimizer.state.values()], "calls sum"),
        (lambda run, own: [each.grad.norm().item() for each in run.model.parameters()], "reads a number"),
        (lambda run, own: nn.utils.clip_grad_norm_(run.model.parameters(), 0.1), "takes a sharded weight"),
    ],
)
def test_a_hook_that_takes_some_rows_for_all_is_stopped(work, expected, two_ranks):
    def is_stopped():
        with pytest.raises(trainkit.TrainkitError, match=rf":\d+ {expected}"):
            hooked(work, *SHARD)

    two_ranks(is_stopped)


def test_gradients_are_freed_without_the_collector(two_ranks):
    def train():
        seen, model = [], seeded(Tower)

        class Notes:
            def on_step(self, run):
                seen.append(weakref.ref(run.optimizer.param_groups[0]["params"][-1].grad))
                assert [each() is None for each in seen[:-1]] == [True] * (run.step - 1)

        gc.disable()
        try:
            words = *SGD, MSE, *SHARD, "trainer.clip_norm=0.5"
            trainkit.run(*words, model=model, train=vectors(17), callbacks={"notes": Notes()})
        finally:
            gc.enable()

    two_ranks(train)


def test_a_hook_that_needs_no_other_rows_or_asks_for_them(two_ranks):
    def work(run, own):
        nn.utils.clip_grad_value_(own, 0.05)
        gradient = run.model.blocks[0].up.weight.grad
        norm = (gradient.full_tensor() if dist.is_initialized() else gradient).norm().item()
        for each in own:
            each.grad.data.mul_(norm * each.numel() ** 0.5)

    close(two_ranks(lambda: hooked(work, *SHARD)), hooked(work))


@pytest.mark.parametrize(
    ("make", "words", "expected"),
    [
        (Tower, ("parallel.mode=dp", "parallel.processes=1"), "parallel.mode=ddp"),
        (Tower, ("parallel.processes=4", "parallel.shard_size=3"), "does not divide the 4 processes"),
        (tied, ("parallel.shard=[blocks]",), "blocks.0.up, blocks.2.up share a weight"),
        (lambda: nn.Linear(4, 1), (), "finds no list of blocks"),
        (Tower, ("simulate.devices=2", "offload.blocks=optimizer"), "which is under offload"),
        (Tower, ("simulate.devices=2", "placement={default:cuda:0,blocks.1:cpu}"), "on one device in each process"),
        (Tower, ("trainer.compile=['']",), "which is under trainer.compile"),
    ],
)
def test_bad_input_is_named_by_the_plan(make, words, expected):
    with pytest.raises(trainkit.TrainkitError, match=expected):
        trainkit.run(*SGD, MSE, *SHARD, "command=plan", *words, model=make(), train=vectors())

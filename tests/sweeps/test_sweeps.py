import json
import os
import signal
import time
from pathlib import Path

import pytest
from models import CLICKS
from support import cli, close, plan_of, start, wait_for, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainkit

pytestmark = pytest.mark.slow

SWEEP = "-m", *CLICKS, "data.val=0.2", "hydra.sweep.dir=sweep"


def trials():
    return json.loads(Path("sweep/sweep.json").read_text())


def test_a_sweep_ranks_its_trials_and_survives_a_failure():
    done = cli(*SWEEP, "placement.tower.*=sim:0,cuda:7,cpu", "model.dropout=0.2", fails=True)
    assert "1 of 3 trials failed" in done.stderr and [trial["number"] for trial in trials()] == [0, 2, 1]
    assert (
        Path("sweep/sweep.txt").read_text() in done.stdout
        and "placement.tower.*=sim:0" in Path("sweep/sweep.txt").read_text()
    )
    assert not any(
        "placement.tower.$" in text or "placement.$" in text
        for text in [done.stdout, *(path.read_text() for path in Path("sweep").rglob("*.yaml"))]
    )
    assert plan_of({"folder": "sweep/0"})["modules"]["tower.0"]["device"] == "sim:0" and list(
        trials()[1]["peak_bytes"]
    ) == ["cpu"]
    close(weights("sweep/2"), weights(trainkit.run(*SWEEP[1:], "model.dropout=0.2")))
    assert (
        b"placement.tower.*"
        in EventAccumulator("sweep/0/tensorboard")
        .Reload()
        .PluginTagToContent("hparams")["_hparams_/session_start_info"]
    )


def test_each_trial_has_its_own_ranks():
    cli(*SWEEP, "parallel.mode=ddp", "parallel.processes=2", "optimizer.lr=0,0.05")
    values = [trial["value"] for trial in trials()]
    assert len(values) == 2 and values[0] < values[1]


def test_ctrl_c_ends_the_sweep():
    process = start(*SWEEP, "trainer.max_steps=1000000", "seed=0,1")
    wait_for(Path("sweep/0/checkpoints/last").exists)
    assert "Another run is using" in cli(*SWEEP, "checkpoint.load=auto", fails=True).stderr
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 130 and "To resume" in output and not Path("sweep/1").exists()


def test_optuna_follows_the_monitored_metric():
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = (
        "hydra/sweeper=optuna",
        "hydra/sweeper/sampler=grid",
        "hydra.sweeper.n_trials=3",
        "optimizer.lr=choice(-1,0.001,0.05)",
    )
    cli(*SWEEP, *search, "task.metrics.r2=torchmetrics.R2Score", "trainer.monitor=val/r2", fails=True)
    best, worse, failed = trials()
    assert best["value"] > worse["value"] and "Invalid learning rate" in failed["error"]
    assert f"best_value: {best['value']}" in Path("sweep/optimization_results.yaml").read_text()


def test_an_optuna_grid_may_end_in_a_failure():
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    done = cli(*SWEEP, "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "optimizer.lr=choice(-1)", fails=True)
    assert "1 of 1 trials failed" in done.stderr and "Traceback" not in done.stderr


def test_submitit():
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    cli(*SWEEP, "hydra/launcher=submitit_local", "placement.to*=cpu,sim:0")
    assert trials()[0]["value"] == trials()[1]["value"] and "sim:0" in trials()[1]["peak_bytes"]


def test_a_trial_is_known_by_its_settings():
    cli(*SWEEP, "checkpoint.load=auto", "optimizer.lr=0.05")
    before = Path("sweep/0/metrics.jsonl").read_text()
    cli(*SWEEP, "checkpoint.load=auto", "optimizer.lr=0.01,0.05")
    assert Path("sweep/0/metrics.jsonl").read_text() == before and len(trials()) == 2
    for trial in trials():
        alone = trainkit.run(*SWEEP[1:], trial["overrides"][-1])
        assert trial["value"] == pytest.approx(alone["metrics"]["val/loss"])


class WarnsTheJob:
    """As SLURM does before a time limit. The trial is a child of the job, which hears the signal."""

    def on_step(self, run):
        if run.step == 2:
            os.kill(os.getppid(), signal.SIGUSR2)
        time.sleep(0.3 * (2 <= run.step < 5))


def test_a_trial_saves_at_submitits_warning_and_carries_on_when_requeued():
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    words = *SWEEP, "trainer.epochs=3"
    cli(*words, "hydra/launcher=submitit_local", "callbacks.slurm=test_sweeps.WarnsTheJob")
    assert "To resume" in Path("sweep/0/trainkit.log").read_text()
    close(weights("sweep/0"), weights(trainkit.run(*words[1:])), 0)

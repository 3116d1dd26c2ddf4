"""Saves that are written while training goes on, and saves by the clock."""

import os
import resource
import time
from pathlib import Path

import pytest
import torch
from models import CLICKS
from safetensors.torch import load_file
from support import close, refusal

import trainkit

RUN = *CLICKS, "hydra.run.dir=run"


class HoldsTheDiskUp:
    """A pipe stands where step 2 writes its weights, so that save gets no further until step 4 reads them."""

    def on_step(self, run):
        path = Path("run/checkpoints/.step-00000002.partial/model.safetensors")
        if run.step == 2:
            path.parent.mkdir(parents=True)
            os.mkfifo(path)
            torch.save(run.model.state_dict(), "at_2.pt")
        if run.step == 3:
            Path("written.safetensors").write_bytes(path.read_bytes())


def test_a_save_holds_its_own_steps_weights_while_later_steps_run():
    """A pipe cannot be synced, so the save then fails, and that stops the run."""
    words = "callbacks.slow=test_background_saves.HoldsTheDiskUp", "checkpoint.every=2", "trainer.max_steps=1000000"
    assert "Cannot write" in refusal(*RUN, *words)
    close(load_file("written.safetensors"), torch.load("at_2.pt"), 0)


class FillsTheDisk:
    def on_step(self, run):
        if run.step == 1000:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        assert run.step < 1900


def test_a_failed_write_stops_the_run_before_the_next_save_is_due():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    words = "model.width=400", "checkpoint.every=1000", "trainer.max_steps=5000", "trainer.log_every=500"
    try:
        assert "Cannot write" in refusal(
            *RUN, *words, "optimizer.lr=0", "callbacks.full=test_background_saves.FillsTheDisk"
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class Clock:
    """Each step takes a minute on the first process's clock, and no time on the others'."""

    def on_start(self, run):
        self.real, self.ahead = time.monotonic, 0
        time.monotonic = lambda: self.real() + self.ahead

    def on_step(self, run):
        self.ahead += 60 * (run.rank == 0)

    def on_end(self, run):
        time.monotonic = self.real


def test_ranks_agree_on_saves_by_time(two_ranks):
    words = (
        "checkpoint.every=2.9min",
        "checkpoint.keep=9",
        "trainer.max_steps=10",
        "callbacks.t=test_background_saves.Clock",
    )
    two_ranks(lambda: trainkit.run(*RUN, *words, "parallel.mode=ddp"))
    steps = [int(path.name[5:]) for path in sorted(Path("run/checkpoints").glob("step-*"))]
    assert steps[-3:] == [steps[0] + 3, steps[0] + 6, 10]


@pytest.mark.parametrize("value", ["soon", "0s", "-3"])
def test_what_is_neither_steps_nor_a_time_is_refused(value):
    assert "15min" in refusal(*RUN, f"checkpoint.every={value}")

"""Carrying a job out with trainkit, in the current folder, and comparing each thing that it leaves."""

import contextlib
import io
import itertools
import shutil
import signal
import tempfile
import traceback
import warnings
from pathlib import Path

import pyarrow.parquet
import torch
from safetensors.torch import load_file
from stored import contents, manifest

import trainkit
from soak import user
from soak.jobs import FILES, OPTIMIZERS
from soak.plain import TABLES_LR, Plain


def failure(job, ranks):
    """What went wrong, or None. `ranks[n](function)` runs a function in n processes."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            _Trial(job, ranks).run()
        except Exception as error:
            return "".join(traceback.format_exception(error, limit=-6))
    return None


def _word(key, value):
    """An override, for a value made of mappings, lists and plain things."""

    def spelt(each):
        if isinstance(each, dict):
            return "{" + ",".join(f"{name}:{spelt(item)}" for name, item in each.items()) + "}"
        return f"[{','.join(map(spelt, each))}]" if isinstance(each, list | tuple) else str(each)

    return f"{key}={'null' if value is None else spelt(value)}"


def _quietly(words, **given):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            return trainkit.run(*words, **given)
        except KeyboardInterrupt as interrupt:
            if getattr(interrupt, "signal", None) != signal.SIGTERM:  # which the job sends itself
                raise


def _close(found, expected, what, tolerance):
    torch.testing.assert_close(
        found, expected, rtol=0, atol=tolerance, check_dtype=not tolerance, msg=lambda text: f"{what}: {text}"
    )


class _Trial:
    def __init__(self, job, ranks):
        self.job, self.ranks, self.plain = job, ranks, Plain(job)
        self.day, self.folder = -1, None
        self.tolerance = 0.15 if job.half else 2e-4  # the plain loop has no stochastic rounding

    def run(self):
        for number, leg in enumerate(self.job.legs):
            before = self.folder
            if not number or leg.start == "extend":
                self._next_day()
                self.folder, start = f"run{number}", {"checkpoint.extend": before}
            elif leg.start == "from_run":
                self.folder, start = f"run{number}", {"from_run": before}
            else:
                start = {"checkpoint.load": "auto"}
                if self.job.mirror:
                    shutil.rmtree(self.folder)
            start["checkpoint.mirror"] = f"file://{Path.cwd()}/mirror-of-{self.folder}" if self.job.mirror else None
            follows = self.job.legs[number + 1 :]
            self._train(leg, start, ends_by_signal=bool(follows) and follows[0].start == "signal")
            if leg.then:
                getattr(self, f"_{leg.then}")(leg)

    def _next_day(self):
        job, self.day = self.job, self.day + 1
        self.columns = user.columns(job.tables, job.samples, self.day)
        self.data = {"data.batch_size": job.batch_size, "data.shuffle": job.shuffle, "data.cache": "false"}
        if job.source in FILES:
            keys = user.write(self.columns, job.source, Path(f"day{self.day}"))
            fields = {name: {"key": key, "category": name[0] == "t"} for name, key in keys.items()}
            folder = f"file://{Path.cwd()}/" * job.by_address + f"day{self.day}"
            self.data |= {"data.train": folder, "data.fields": fields}
        else:
            target = f"soak.user.{'Stream' if job.source == 'stream' else job.source}"
            made = {"_target_": target, "tables": job.tables, "samples": job.samples, "day": self.day}
            self.data["data.train"] = made | ({"batch_size": job.batch_size} if job.source == "loader" else {})
        self.batches = self._order()
        self.plain.start(self.columns)

    def _order(self):
        """The samples of each step. A shuffled order is that of one process, which must give each sample once."""
        job, steps = self.job, sum(leg.steps for leg in self.job.legs)
        epochs = -(-steps // -(-job.samples // job.batch_size))
        order = torch.arange(job.samples).repeat(epochs, 1)
        if job.shuffle:
            recorder = user.Recorder()
            _quietly([*itertools.starmap(_word, self.data.items()), f"trainer.epochs={epochs}"], model=recorder)
            order = torch.cdist(torch.cat(recorder.seen), self.columns["x"], p=1).argmin(1).view(epochs, -1)
            assert (order.sort().values == torch.arange(job.samples)).all(), "an epoch is not each sample once"
        return iter([batch for epoch in order for batch in epoch.split(job.batch_size)])

    def _settings(self):
        job = self.job
        fixed = {f"t{index}": rows for index, (rows, _, _) in enumerate(job.tables)}
        model = {
            "_target_": "soak.user.as_lightning" if job.lightning else "soak.user.Lopsided",
            "rows": '"${vocab:}"' if job.source in FILES else fixed,
            **{name: getattr(job, name) for name in ("tables", "tie", "branch", "masked", "norm", "wide", "level")},
            "hooked": job.hooked,
            "aloof": job.aloof,
        }
        loss = "soak.user.squared_where_known" if job.masked else "soak.user.squared"
        return self.data | {
            "model": model,
            **({} if job.lightning else {"task.target": "y", "task.loss": loss}),
            "optimizer": {"_target_": f"torch.optim.{job.optimizer}", **OPTIMIZERS[job.optimizer]},
            "scheduler": {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 2, "gamma": 0.5}
            if job.schedule
            else None,
            "tables": {"modules": ["tables"] * bool(job.tables), "optimizer": job.rule, "lr": TABLES_LR},
            "tables.dtype": "bf16" if job.half else None,
            "trainer.freeze": [job.frozen] * bool(job.frozen),
            "trainer.clip_norm": job.clip,
            "trainer.ema": {"decay": 0.75} if job.ema else None,
            "checkpoint.keep": 100,
        }

    def _command(self, leg, settings):
        mode = "ddp" if leg.processes > 1 else "dp" if leg.data_parallel else "none"
        layout = {
            "simulate": {"devices": max(2, leg.processes), "strict": True} if leg.cards else {},
            "parallel": {
                "mode": mode,
                "timeout": 60,
                "shard": leg.shard,
                "pipeline": leg.pipeline and "command" not in settings,
                "modules": ["body"] if leg.data_parallel else "auto",
            },
            "placement": "cpu",
            **{f"placement.{name}": f"gpu:{card}" for name, card in leg.cards},
            "offload": {},
            **{f"offload.{name}": kind for name, kind in leg.offload},
            "trainer.micro_batches": leg.micro_batches,
            "trainer.recompute": ["body"] * leg.recompute,
        }
        words = list(itertools.starmap(_word, (settings | layout).items()))
        try:
            return _quietly(words) if leg.processes == 1 else self.ranks[leg.processes](lambda: _quietly(words))
        except Exception as error:
            error.add_note(f"In: {' '.join(words)}")
            raise

    def _train(self, leg, start, ends_by_signal):
        first, last = self.plain.step + 1, self.plain.step + leg.steps
        witness = {
            "_target_": "soak.user.Witness",
            "meddles_at": self.job.meddle,
            "thaws_at": self.job.thaw,
            "signals_at": last * ends_by_signal,
        }
        own = {"hydra.run.dir": self.folder, "callbacks.witness": witness, "checkpoint.every": leg.every}
        own["trainer.max_steps"] = last + 5 * ends_by_signal
        self._command(leg, ({} if "from_run" in start else self._settings()) | start | own)
        self.plain.train(itertools.islice(self.batches, leg.steps))
        for step in (step for step in range(first, last + 1) if step % leg.every == 0 or step == last):
            self._compare_with_memory(step, leg.processes)
        stored = self._stored(last)
        expected = self.plain.model.state_dict()
        _close(
            {name: stored[name] for name in expected}, expected, f"step {last} beside the plain loop", self.tolerance
        )

    def _stored(self, step):
        path = Path(self.folder, f"checkpoints/step-{step:08}")
        stored = {name.removesuffix("/weight"): each for name, each in contents(path).items()}
        return stored | {alias: stored[name] for alias, name in manifest(path)["ties"].items()}

    def _compare_with_memory(self, step, processes):
        held = [torch.load(f"{self.folder}/held-{step}-{rank}.pt") for rank in range(processes)]
        stored = self._stored(step)
        for name in held[0]:
            copies = [each[name] for each in held]
            for values in [torch.cat(copies)] if name.startswith("tables.") else copies:
                _close(stored[name], values, f"{name} in the checkpoint of step {step} beside memory", 0)

    def _finished(self, command, **more):
        return {"from_run": self.folder, "command": command, "callbacks": {}, **more}

    def _predict(self, leg):
        test = {"data.test": self.data["data.train"], "output": "out.parquet"}
        self._command(leg, self._finished("predict", **test))
        expected = self.plain.served()(**{name: each for name, each in self.plain.columns.items() if name != "y"})
        _close(
            torch.tensor(pyarrow.parquet.read_table("out.parquet")["output"].to_pylist()),
            expected,
            "predictions",
            self.tolerance,
        )

    def _evaluate(self, leg):
        if self.job.lightning and self.job.masked:
            return  # Lightning's own mean of what a module logs depends on the batches
        found = self._command(leg, self._finished("evaluate", **{"data.val": self.data["data.train"]}))["metrics"]
        _close(
            torch.tensor(found["val/loss"]),
            user.loss_of(self.plain.served(), self.plain.columns),
            "val/loss",
            self.tolerance,
        )

    def _export(self, leg):
        _quietly([f"from_run={self.folder}", "command=export", "output=out.safetensors"])
        _close(load_file("out.safetensors"), self.plain.served().state_dict(), "the export", self.tolerance)

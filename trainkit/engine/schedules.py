"""Learning-rate schedules: any of torch's, or a warm-up and a decay in two keys."""

import copy
import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from trainkit.config.kinds import Target
from trainkit.config.targets import Targets, call
from trainkit.errors import TrainkitError
from trainkit.internals import pytorch

_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "none": lambda done: 1.0,
}


class Schedule:
    """A scheduler or none. If its settings change between runs, it is replayed from the start with the new ones."""

    def __init__(
        self, optimizer: Any, spec: Target | None, targets: Targets, mode: str, key: str = "scheduler"
    ) -> None:
        length: dict[str, int] = {}

        def total_steps(argument: str) -> int:
            return length.setdefault("total_steps", targets.late["total_steps"](argument))

        watching = dataclasses.replace(targets, late={**targets.late, "total_steps": total_steps})
        self.scheduler: Any = spec and _make(spec, optimizer, watching, mode, key)
        self.on_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        self.can_be_replayed = bool(self.scheduler) and not self.on_plateau
        self.configured: dict[str, Any] = {"scheduler": copy.deepcopy(self.state_dict()), "spec": spec, **length}
        self.steps, self._key = 0, key

    def advance(self) -> None:
        if self.can_be_replayed:
            self.scheduler.step()
            self.steps += 1

    def cover_new_groups(self) -> None:
        """Torch's schedulers keep lists with an entry for each parameter group, and do not extend them."""
        groups = self.scheduler.optimizer.param_groups if self.scheduler else []
        for scheduler in pytorch.schedulers_within(self.scheduler):
            for name in ("lr_lambdas", "min_lrs"):
                if entries := getattr(scheduler, name, None):
                    entries += entries[:1] * (len(groups) - len(entries))
            rates = getattr(scheduler, "base_lrs", list(groups))
            for group in groups[len(rates) :]:
                rates.append(group.setdefault("initial_lr", group["lr"]))
                if isinstance(self.scheduler, LambdaLR):
                    group["lr"] = rates[-1] * self.scheduler.lr_lambdas[0](self.scheduler.last_epoch)

    def state_dict(self) -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # LambdaLR's reminder to save the optimizer too
            return self.scheduler.state_dict() if self.scheduler else {}

    def changes_since(self, then: dict[str, Any]) -> list[str]:
        """The settings that differ from `then`, which is an earlier run's `configured`."""
        now, changes = self.configured, []
        if then["spec"] != now["spec"]:
            changes.append(f"{self._key} ({then['spec']} to {now['spec']})")
        if "total_steps" in now and then.get("total_steps") != now["total_steps"]:
            changes.append(f"the length of the schedule (now {now['total_steps']} steps)")
        return changes

    def replay(self, steps: int) -> None:
        """Many schedulers compute each rate from the one before, so the old rate cannot be carried over."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for _ in range(steps):
                call(self.advance, self._key)

    def restore(self, state: dict[str, Any], steps: int, then: dict[str, Any]) -> None:
        self.steps = steps
        if self.scheduler:
            now = pytorch.scheduler_settings(self.configured["scheduler"]) if self.on_plateau else {}
            self.scheduler.load_state_dict(
                state | {key: now[key] for key in now if then["scheduler"].get(key) != now[key]}
            )


def _make(spec: Target, optimizer: torch.optim.Optimizer, targets: Targets, mode: str, key: str) -> Any:
    if isinstance(spec, dict) and "_target_" not in spec:
        return _warm_up(spec, optimizer, targets)
    extra: dict[str, Any] = {}
    if isinstance(spec, dict) and isinstance(
        inner := spec.get("schedulers"), list
    ):  # SequentialLR and ChainedScheduler
        extra["schedulers"] = [_make(each, optimizer, targets, mode, f"{key}.schedulers") for each in inner]
        spec = {name: value for name, value in spec.items() if name != "schedulers"}
    make = targets.partial(spec, key)
    if make.func is ReduceLROnPlateau and "mode" not in make.keywords:
        extra["mode"] = mode
    return call(make, key, optimizer=optimizer, **extra) if extra else call(make, key, optimizer)


def _warm_up(spec: dict[str, Any], optimizer: torch.optim.Optimizer, targets: Targets) -> LambdaLR:
    warmup, decay = spec.get("warmup", 0), spec.get("decay") or "none"
    if spec.keys() - {"warmup", "decay"} or decay not in _DECAYS or not isinstance(warmup, int) or warmup < 0:
        raise TrainkitError(
            f"scheduler is {spec}. "
            "Give it a _target_, or just warmup (a number of steps) and decay (cosine, linear or none)."
        )
    span = 1 if decay == "none" else max(targets.late["total_steps"]("") - warmup, 1)
    return LambdaLR(
        optimizer, lambda step: (step + 1) / warmup if step < warmup else _DECAYS[decay](min((step - warmup) / span, 1))
    )

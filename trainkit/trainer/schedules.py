"""Learning-rate schedules: any of torch's, or a warm-up and a decay in two keys."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from trainkit.config.schema import Target
from trainkit.config.targets import Targets, call
from trainkit.errors import TrainkitError

_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "none": lambda done: 1.0,
}


def make_scheduler(
    spec: Target, optimizer: torch.optim.Optimizer, targets: Targets, mode: str, key: str = "scheduler"
) -> Any:
    if isinstance(spec, dict) and "_target_" not in spec:
        return _warm_up(spec, optimizer, targets)
    extra: dict[str, Any] = {}
    if isinstance(spec, dict) and isinstance(
        inner := spec.get("schedulers"), list
    ):  # SequentialLR and ChainedScheduler
        extra["schedulers"] = [make_scheduler(each, optimizer, targets, mode, f"{key}.schedulers") for each in inner]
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

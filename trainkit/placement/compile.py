"""`trainer.compile`: `torch.compile` of single modules."""

from typing import Any

import torch
from torch import nn

from trainkit.base.wrappers import Call, Level, Wrapper
from trainkit.placement.router import router


class Compile(Wrapper):
    level = Level.COMPILE

    def __init__(self, device: torch.device) -> None:
        # Simulated devices have no code generator: their graphs are captured, then run operator by operator.
        self._backend = "eager" if device.type == "sim" else "inductor"
        self._compiled: Call | None = None

    def __call__(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._compiled = self._compiled or torch.compile(call, backend=self._backend)
        with router().paused():
            return self._compiled(*args, **kwargs)

"""Activation checkpointing and compilation of single modules, in a way that routing survives."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainkit.base.intercept import intercept
from trainkit.placement.router import Frame, router


def recompute(module: nn.Module) -> Callable[[], None]:
    def around(forward: Any, self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(self, *args, **kwargs)
        frames, latest = router().frames[-1:], router().latest

        @contextlib.contextmanager
        def again() -> Iterator[None]:
            """The second run is routed like the first, and leaves running statistics alone."""
            saved = [(buffer, buffer.clone()) for buffer in self.buffers()]
            with contextlib.ExitStack() as stack:
                for frame in frames:
                    stack.enter_context(router().running(Frame(frame.device, frame.sealed)))
                    router().latest = latest
                stack.callback(lambda: [buffer.data.copy_(value) for buffer, value in saved])
                yield

        if frames and not frames[0].sealed:
            router().copies.clear()  # the second run will start without them
        contexts = contextlib.nullcontext(), again()
        return checkpoint(
            lambda *a: forward(self, *a, **kwargs), *args, use_reentrant=False, context_fn=lambda: contexts
        )

    return intercept(module, around)


def compile_forward(module: nn.Module, device: torch.device) -> Callable[[], None]:
    # Simulated devices have no code generator: their graphs are captured, then run operator by operator.
    compiled = torch.compile(type(module).forward, backend="eager" if device.type == "sim" else "inductor")

    def around(_: Any, self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with router().paused():
            return compiled(self, *args, **kwargs)

    return intercept(module, around)

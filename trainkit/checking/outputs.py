"""Finding the first module whose output differs between two runs that split their rows differently."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import nn

from trainkit.base.nested import tensors


@contextlib.contextmanager
def output_sums(model: nn.Module) -> Iterator[dict[str, list[float]]]:
    """For each module, as they finish: sums over its outputs that do not depend on how rows were split."""
    sums: dict[str, list[float]] = {}
    lock = threading.Lock()

    def add(path: str, output: Any) -> None:
        for values in (
            each.detach().cpu().double() for each in tensors(output) if each.is_floating_point() and each.dim()
        ):
            parts = (
                values.numel(),
                float(values.abs().sum()),
                float((values * values.abs().sqrt()).sum()),
                float(values.abs().pow(1.5).sum()),
            )
            with lock:
                sums[path] = [old + new for old, new in zip(sums.get(path, [0.0] * 4), parts, strict=True)]

    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            stack.enter_context(
                nn.Module.register_forward_hook(module, lambda _, __, output, path=path: add(path, output))
            )  # type: ignore[misc]
        yield sums


def first_different(
    expected: dict[str, list[float]], shares: list[dict[str, list[float]]], tolerance: float
) -> str | None:
    for path, (count, size, signed, power) in expected.items():
        found = [sum(share.get(path, [0.0] * 4)[index] for share in shares) for index in range(4)]
        if found[0] == count and (
            abs(found[1] - size) > tolerance * size or abs(found[2] - signed) > tolerance * power
        ):
            return path
    return None

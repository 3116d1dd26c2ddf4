"""Stopping a split run at the step whose parts leave a buffer differently, which the probe's rows did not show."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from trainkit.base.nested import sample
from trainkit.engine.engine import Engine
from trainkit.errors import TrainkitError, listing
from trainkit.internals import pytorch

_STOCK_LOSSES = nn.MSELoss.__module__  # whose buffers are class weights


def refusal(cause: str, names: Sequence[str]) -> TrainkitError:
    return TrainkitError(
        f"{cause}, but the forward pass changes {listing(names)}, which would not end up as after the whole batch. "
        "Make that change once in a step, in a callback's on_step, keep batches whole, or set "
        "parallel.allow_coupled=true to accept another result."
    )


class _Copy:
    """Samples of some buffers, joined by device and type, so that comparing all takes one wait for each."""

    def __init__(self, buffers: Mapping[str, Tensor]) -> None:
        groups: dict[object, dict[str, Tensor]] = {}
        for name, each in buffers.items():
            groups.setdefault((each.device, each.dtype), {})[name] = sample(each)
        self.sizes = [{name: len(each) for name, each in group.items()} for group in groups.values()]
        self.joined = [torch.cat(list(group.values())) for group in groups.values()]

    def is_like(self, other: "_Copy") -> bool:
        return self.sizes == other.sizes and all(map(_are_same, self.joined, other.joined))

    def by_name(self) -> dict[str, Tensor]:
        pairs = zip(self.sizes, self.joined, strict=True)
        return {
            name: each.clone()
            for sizes, joined in pairs
            for name, each in zip(sizes, joined.cpu().split(list(sizes.values())), strict=True)
        }


class BufferWatch:
    """A step may set a buffer, as from a schedule, if every part of its batch leaves the same values there."""

    def __init__(self, engine: Engine) -> None:
        self._world, tested = engine.world, engine.tested
        self._slots = {
            full_name: (pytorch.buffer_slots(module), name)
            for path, module in engine.task.modules().items()
            if tested and not isinstance(module, pytorch.BatchNorm) and type(module).__module__ != _STOCK_LOSSES
            for name in pytorch.persistent_buffers(module)
            if (full_name := f"{path}.{name}".lstrip(".")) not in tested.changing
        }
        self._has_loss = any(name.startswith("task.loss.") for name in self._slots)
        self._copies: list[_Copy] = []  # from before the first pass, after it, and after the latest

    def start(self) -> None:
        self._copies = []
        self.look()

    def look(self) -> None:
        """Call this after each forward pass."""
        if self._slots:
            buffers = {full_name: slots[name] for full_name, (slots, name) in self._slots.items() if name in slots}
            dense = {name: each for name, each in buffers.items() if each is not None and each.layout == torch.strided}
            self._copies = [*self._copies[:2], _Copy(dense)]

    def check(self, number: int, may_differ: bool = True) -> None:
        """Every process calls this. `may_differ` is False if the model's buffers are known to be the same in all."""
        if not self._slots:
            return
        before, *after = self._copies
        left = [] if all(map(before.is_like, after)) else [each.by_name() for each in after]
        changed = _differing([before.by_name(), *left]) if left else []
        is_compared = self._world.size > 1 and (may_differ or self._has_loss)
        if is_compared and (changed := [name for each in self._world.gather(changed) for name in each]):
            left = [each for own in self._world.gather([each.by_name() for each in after]) for each in own]
        if names := [name for name in _differing(left) if name in changed]:
            raise refusal(f"The batch of step {number} is split", names)


def _differing(copies: Sequence[Mapping[str, Tensor]]) -> list[str]:
    def is_alike(name: str) -> bool:
        return all(name in each and _are_same(each[name], copies[0][name]) for each in copies)

    return [name for name in dict.fromkeys(name for each in copies for name in each) if not is_alike(name)]


def _are_same(one: Tensor, other: Tensor) -> bool:
    """Bit for bit, so that a NaN is itself."""
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))

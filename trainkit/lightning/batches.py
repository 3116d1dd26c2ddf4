"""A batch on its way to a step: the transfer hooks, the module's device, and the one batch that hooks see."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainkit.base.nested import leaves
from trainkit.data.sources.cutting import Layout
from trainkit.errors import TrainkitError
from trainkit.lightning import hooks
from trainkit.tasks.task import concatenate_fields


class Transfer:
    """Calls the three transfer hooks. As in Lightning, a DataModule's come before the module's."""

    def __init__(self, model: Any, datamodule: Any) -> None:
        self._model, of_data = model, hooks.overridden(datamodule)
        own = of_data | hooks.overridden(model)
        self._holders = {name: datamodule if name in of_data else model for name in hooks.TRANSFERS if name in own}
        self.moves = False  # even if no hook does; otherwise each tensor goes to the device that first needs it

    @property
    def is_idle(self) -> bool:
        return not (self.moves or self._holders)

    @property
    def has_hooks(self) -> bool:
        return bool(self._holders)

    def __call__(self, batch: Any) -> Any:
        before, move, after = hooks.TRANSFERS
        if before in self._holders:
            batch = hooks.call(getattr(self._holders[before], before), batch, 0)
        if self.moves or move in self._holders:
            batch = hooks.call(getattr(self._holders.get(move, self._model), move), batch, self._model.device, 0)
        if after in self._holders:
            batch = hooks.call(getattr(self._holders[after], after), batch, 0)
        return batch


def shown_as_one(parts: list[Any], hook: Callable[[Any], None]) -> tuple[Any, list[Any]]:
    """Call a hook on micro-batches as one batch. Returns that batch, and the micro-batches with the hook's changes."""
    if len(parts) == 1:
        hook(parts[0])
        return parts[0], parts
    rows = [Layout.along_first_axes(part).rows(part) for part in parts]
    try:
        whole = concatenate_fields(parts)
    except (TrainkitError, TypeError, RuntimeError):  # such as packed sequences, or graphs
        whole = parts[0]
    before = [(leaf, leaf.clone() if isinstance(leaf, Tensor) else None) for leaf in leaves(whole)]
    hook(whole)
    after = list(leaves(whole))
    if len(before) == len(after) and all(map(_is_unchanged, before, after)):
        return whole, parts
    layout = Layout.along_first_axes(whole)
    if None in rows or layout.rows(whole) != sum(filter(None, rows)):
        raise TrainkitError(
            "on_train_batch_start changes the batch, which cannot then be cut into trainer.micro_batches again. "
            "Make that change in on_after_batch_transfer, which is given each micro-batch."
        )
    stops = torch.tensor(rows).cumsum(0).tolist()
    return whole, [layout.cut(whole, slice(start, stop)) for start, stop in zip([0, *stops], stops, strict=False)]


def _is_unchanged(before: tuple[Any, Tensor | None], now: Any) -> bool:
    leaf, values = before
    return leaf is now and (values is None or bool(((values == now) | (values != values)).all()))

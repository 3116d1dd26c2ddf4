"""All of a model's tables, stepped as one optimizer."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from trainkit.errors import TrainkitError
from trainkit.tables import fused, rules
from trainkit.tables.sharding import Exchange
from trainkit.tables.table import Table, Use

log = logging.getLogger(__name__)


class Tables:
    def __init__(self, tables: Sequence[Table], exchange: Exchange | None = None, overlap: bool = False) -> None:
        self.tables, self.exchange = tables, exchange
        self._sorter = ThreadPoolExecutor(1) if overlap and not exchange else None
        self._early: Future[list[fused.Sorted]] | None = None
        self._read_directly: set[str] = set()

    def after_forward(self) -> None:
        """Every process calls this after its last forward pass of a batch, also one that had no rows."""
        if self.exchange:
            self.exchange.serve()
        if self._sorter and torch.is_grad_enabled():  # sort the ids while the accelerator runs the backward pass
            single = [(table, table.uses[0]) for table in self.tables if table.fused and len(table.uses) == 1]
            self._early = self._sorter.submit(fused.sort, single, threaded=False)

    def after_backward(self) -> None:
        for table in self.tables:
            table.uses = [use for use in table.uses if use.grad is not None]
            if table.weight.grad is not None:
                self._take_direct_gradient(table)
        if self.exchange:
            self.exchange.return_gradients(self.merged())

    def merged(self) -> list[Use | None]:
        """For each table, its distinct ids with their summed gradients."""
        for item in self._sorted():
            item.table.uses = [fused.merge(item)]
        for table in self.tables:
            if table.uses and not table.fused:
                table.uses = [_merge_in_torch(table)]
        return [table.uses[0] if table.uses else None for table in self.tables]

    def step(self, lr: float, scale: Tensor | None = None) -> None:
        """Apply the waiting gradients, multiplied by `scale`."""
        for table in self.tables:
            table.steps += bool(table.uses)
            if table.uses and not table.fused:
                use = _merge_in_torch(table)
                assert use.grad is not None
                grads = use.grad if scale is None else use.grad * scale.to(use.grad.device)
                table.update(use.ids, grads, rules.step_size(table.rule, lr, table.steps))
        if items := self._sorted():
            fused.update(items, lr, 1.0 if scale is None else float(scale))
        self.clear()

    def clear(self) -> None:
        for table in self.tables:
            table.uses = []

    def _sorted(self) -> list[fused.Sorted]:
        waiting = [(table, _joined(table.uses)) for table in self.tables if table.fused and table.uses]
        early, self._early = self._early.result() if self._early else [], None
        return early if [(item.table, item.use) for item in early] == waiting else fused.sort(waiting)

    def _take_direct_gradient(self, table: Table) -> None:
        cause = f"The model reads {table.name} directly, not only through its module"
        if self.exchange:
            raise TrainkitError(
                f"{cause}, but each process holds only some rows. Take {table.path} out of tables.modules."
            )
        if table.name not in self._read_directly:
            self._read_directly.add(table.name)
            log.warning(f"{cause}, which makes a gradient as large as the table in each step.")
        assert table.weight.grad is not None
        grad, table.weight.grad = table.weight.grad.to_dense(), None
        ids = grad.any(1).nonzero().squeeze(1)
        table.uses.append(Use(ids.cpu(), grad=grad[ids]))


def _joined(uses: list[Use]) -> Use:
    """Several lookups of one table, as one."""
    if len(uses) == 1:
        return uses[0]
    ids, offsets, start = [], [], 0
    for use in uses:  # each may have its own padding id
        kept = use.ids != use.padding
        before = torch.nn.functional.pad(kept.cumsum(0), (1, 0))
        ids.append(use.ids[kept])
        offsets.append(start + (before[:-1] if use.offsets is None else before[use.offsets]))
        start += len(ids[-1])
    return Use(torch.cat(ids), torch.cat(offsets), grad=torch.cat([use.grad for use in uses if use.grad is not None]))


def _merge_in_torch(table: Table) -> Use:
    grads = torch.cat([use.grad for use in table.uses if use.grad is not None]).to(table.dtype)
    ids = torch.cat([use.ids.masked_fill(use.ids == use.padding, -1) for use in table.uses])
    distinct, places = ids.unique(return_inverse=True)
    sums = grads.new_zeros(len(distinct), table.width).index_add_(0, places.to(grads.device), grads)
    padded = int((distinct < 0).sum())
    return Use(distinct[padded:], grad=sums[padded:])

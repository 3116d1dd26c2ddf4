"""Row stores: where some tables' rows are kept, and how they are read and updated there."""

import abc
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.base.devices import CPU
from trainkit.tables import fused, rounding, rules
from trainkit.tables.table import Lookup, Table, concatenated


class RowStore(abc.ABC):
    """A step calls `lookup` any number of times, then `end_forward`, `end_backward`, perhaps `merge`, and `apply`."""

    ids_device = CPU  # where it likes its ids. It takes those on the host too.

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables

    @abc.abstractmethod
    def lookup(self, table: Table, lookup: Lookup) -> Tensor:
        """A new tensor with the sum of each bag's current rows, on the table's device and in its `dtype`."""

    def end_forward(self) -> None:  # noqa: B027 - most stores have nothing to do here
        """This process has made its last lookup of the batch."""

    def end_backward(self) -> None:  # noqa: B027
        """The gradients are complete, in each table's `lookups`."""

    @abc.abstractmethod
    def merge(self) -> None:
        """Leave each table with at most one lookup: its distinct ids, and the sum of each one's gradients."""

    @abc.abstractmethod
    def apply(self, lr: float, scale: Tensor | None) -> None:
        """Update the rows with their gradients, multiplied by `scale`."""

    def flush(self) -> None:  # noqa: B027
        """Bring each table's `weight` and `state` up to date, for code that reads them directly."""

    def close(self) -> None:  # noqa: B027
        """Leave the weights as ordinary parameters."""


class HostStore(RowStore):
    """Tables in host memory, served by the fused kernels."""

    def __init__(self, tables: Sequence[Table], overlap: bool, card: torch.device | None) -> None:
        """With `overlap`, ids are sorted while an accelerator runs the backward pass. Rows may go on to `card`."""
        super().__init__(tables)
        self._card = card
        self._sorter = ThreadPoolExecutor(1) if overlap else None
        self._early: Future[list[fused.Sorted]] | None = None

    @staticmethod
    def takes(table: Table) -> bool:
        return table.weight.is_cpu and table.weight.dtype in rules.FUSED_DTYPES and table.weight.is_contiguous()

    def lookup(self, table: Table, lookup: Lookup) -> Tensor:
        return fused.pooled(table, lookup, self._card)

    def end_forward(self) -> None:
        if self._sorter and torch.is_grad_enabled():
            single = [(table, table.lookups[0]) for table in self.tables if len(table.lookups) == 1]
            self._early = self._sorter.submit(fused.sort, single, threaded=False)

    def merge(self) -> None:
        for item in self._sorted():
            item.table.lookups = [fused.merge(item)]

    def apply(self, lr: float, scale: Tensor | None) -> None:
        if items := self._sorted():
            fused.update(items, lr, 1.0 if scale is None else float(scale))

    def _sorted(self) -> list[fused.Sorted]:
        waiting = [(table, concatenated(table.lookups)) for table in self.tables if table.lookups]
        early, self._early = self._early.result() if self._early else [], None
        return early if [(item.table, item.lookup) for item in early] == waiting else fused.sort(waiting)


class TorchStore(RowStore):
    """Tables of any type on any device, served by torch's operators."""

    def lookup(self, table: Table, lookup: Lookup) -> Tensor:
        table.check(lookup.ids)
        if table.weight.dtype == table.dtype:
            return lookup.pool(table.weight.data, lookup.ids)
        rows = table.weight.data[lookup.ids.to(table.weight.device)]
        return lookup.pool(rows.to(table.dtype), torch.arange(len(rows)))

    def merge(self) -> None:
        for table in (table for table in self.tables if table.lookups):
            table.lookups = [merged(concatenated(table.lookups), table.dtype)]

    def apply(self, lr: float, scale: Tensor | None) -> None:
        self.merge()
        for table in (table for table in self.tables if table.lookups):
            (lookup,), device = table.lookups, table.weight.device
            assert lookup.grad is not None
            ids, grads = lookup.ids.to(device), lookup.grad if scale is None else lookup.grad * scale.to(device)
            change = rules.step_size(table.rule, lr, table.steps) * rules.direction(table.rule, table.state, ids, grads)
            rows = table.weight.data
            rows[ids] = rounding.rounded(rows[ids] - change, rows.dtype, table.step_key(), ids)


def merged(lookup: Lookup, dtype: torch.dtype) -> Lookup:
    """Add up each row's gradients, in input order. `index_add_` on a card has no fixed order."""
    assert lookup.grad is not None
    if lookup.is_merged:
        return lookup
    kept = lookup.ids != lookup.padding
    ids, order = lookup.ids[kept].sort(stable=True)
    distinct, counts = ids.unique_consecutive(return_counts=True)
    bags, starts = (
        each.to(lookup.grad.device) for each in (lookup.bag_of_each_id()[kept][order], counts.cumsum(0) - counts)
    )
    return Lookup(distinct, grad=F.embedding_bag(bags, lookup.grad.to(dtype), starts, mode="sum"), is_merged=True)

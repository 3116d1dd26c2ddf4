"""The row store of a card: for tables in its memory, and for offloaded ones behind a cache of hot rows."""

import contextlib
import functools
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from trainkit.base.devices import simulator
from trainkit.base.transfers import CARDS, PendingScalar, send
from trainkit.errors import TrainkitError, one_line
from trainkit.internals import pytorch
from trainkit.tables import card_operators, rules, watch
from trainkit.tables.group import BAD_ID, Group
from trainkit.tables.runs import Runs, sort
from trainkit.tables.stores import RowStore
from trainkit.tables.table import Lookup, Table, offsets_message, outside_message

log = logging.getLogger(__name__)
_PATIENCE = 10  # batches without the cache, before a warning


class Kernels(Protocol):
    """What a card's store needs, from Triton or from torch. In `keys`, -1 is no row, and the others are distinct."""

    def pool(self, group: Group, table: Table, lookup: Lookup) -> Tensor:
        """The float32 sum of each bag's rows. Bad ids and offsets add nothing, and are noted in the group's faults."""

    def add_up(self, runs: Runs, grads: Tensor) -> Tensor:
        """At each row's first place the sum of its gradients, and elsewhere zeros."""

    def update(self, group: Group, keys: Tensor, sums: Tensor, rates: Tensor, scale: Tensor) -> None:
        """Step the rows wherever they are. `rates` has each owner's step size."""

    def move(self, group: Group, keys: Tensor, into_cache: bool) -> None:
        """Copy rows and their state between host memory and their slots."""


@functools.cache
def kernels_for(device: torch.device) -> Kernels:
    """Triton's kernels where they can run, and otherwise torch's operators."""
    if device.type == "sim" and os.environ.get("TRITON_INTERPRET") != "1":
        return card_operators
    try:
        from trainkit.tables import card_kernels

        with torch.get_device_module(device).device(device):
            card_kernels.try_out(device)
    except Exception as error:  # Triton, its compilers and the driver each have their own kinds
        log.warning(
            f"Tables on {device} use slower operators, since Triton does not run ({one_line(error)[:200]}). "
            "Install triton and a C compiler."
        )
        return card_operators
    return card_kernels


class CardStore(RowStore):
    """Tables of one width and type on one card. One sort and one update serve them all, and the host does not wait."""

    def __init__(self, tables: Sequence[Table], cache_bytes: int) -> None:
        super().__init__(tables)
        self._group = group = Group(tables, cache_bytes)
        self.ids_device, self._kernels, self._cache = group.device, kernels_for(group.device), group.cache
        self._cached = group.offloaded if group.cache.has_room else []
        self._watches = [watch.before_use(table.weight, self._empty_cache) for table in self._cached]
        self._only_read: dict[Table, list[Lookup]] = defaultdict(list)
        self._merged: tuple[list[Lookup], Runs, Tensor] | None = None  # the tables' lookups, their runs and sums
        self._faults: PendingScalar | None = None
        self._batches_without_cache = 0

    @staticmethod
    def takes(table: Table) -> bool:
        weight = table.weight
        return weight.device.type in CARDS and weight.dtype in rules.FUSED_DTYPES and weight.is_contiguous()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Select the card for the block, and turn off the router and the watch on the weights."""
        device = self._group.device
        with pytorch.without_modes(), torch.get_device_module(device).device(device):
            yield

    def _in_kernel(self) -> contextlib.AbstractContextManager[None]:
        return simulator().as_one_kernel() if self._group.device.type == "sim" else contextlib.nullcontext()

    def lookup(self, table: Table, lookup: Lookup) -> Tensor:
        with self._working():
            lookup = self._on_card(lookup)
            if table in self._cached and not (table.weight.requires_grad and torch.is_grad_enabled()):
                self._only_read[table].append(lookup)
            with self._in_kernel():
                return self._kernels.pool(self._group, table, lookup)

    def _on_card(self, lookup: Lookup) -> Lookup:
        """Ids that the model gave are there already."""
        if not lookup.ids.is_cpu:
            return lookup
        offsets = None if lookup.offsets is None else send(lookup.offsets, self._group.device)
        return replace(lookup, ids=send(lookup.ids, self._group.device), offsets=offsets)

    def end_forward(self) -> None:
        with self._working():
            self._faults = PendingScalar(self._group.faults)
            if self._only_read:  # rows that are trained enter the cache when they are updated
                self._admit(sort(self._group, self._only_read))
                self._only_read.clear()
        if not torch.is_grad_enabled():
            self._report_faults()

    def end_backward(self) -> None:
        self._report_faults()

    def _report_faults(self) -> None:
        """Raise for ids that were outside their table. It waits for the forward pass only, as reading the loss does."""
        pending, self._faults = self._faults, None
        for table, (kind, value) in zip(self.tables, pending.read() if pending else (), strict=False):
            if kind:
                self._group.faults.zero_()
                raise TrainkitError(
                    outside_message(table.path, value, table.rows) if kind == BAD_ID else offsets_message(table.path)
                )

    def merge(self) -> None:
        waiting = [lookup for table in self.tables for lookup in table.lookups]
        if not waiting:
            self._merged = None
        elif not self._merged or self._merged[0] != waiting:
            with self._working(), torch.no_grad():
                self._merge()

    def _merge(self) -> None:
        lookups = {table: list(map(self._on_card, table.lookups)) for table in self.tables if table.lookups}
        runs = sort(self._group, lookups)
        grads = torch.cat([each.grad for own in lookups.values() for each in own if each.grad is not None])
        with self._in_kernel():
            sums = self._kernels.add_up(runs, grads.float().contiguous())
        lengths = list(runs.lengths.values())
        merged = [
            Lookup(ids, grad=own, is_merged=True)
            for ids, own in zip(runs.ids.split(lengths), sums.split(lengths), strict=True)
        ]
        for table, lookup in zip(runs.lengths, merged, strict=True):
            table.lookups = [lookup]
        self._merged = merged, runs, sums

    def apply(self, lr: float, scale: Tensor | None) -> None:
        self.merge()
        if not self._merged:
            return
        (_, runs, sums), self._merged, device = self._merged, None, self._group.device
        with self._working():
            sizes = [rules.step_size(table.rule, lr, max(table.steps, 1)) for table in self.tables]
            rates = send(torch.tensor([1.0, *sizes], dtype=torch.float32), device)  # owners count from 1
            factor = rates[:1] if scale is None else send(scale.float(), device)
            if self._cached:
                self._admit(runs)
            with self._in_kernel():
                self._kernels.update(self._group, runs.keys, sums, rates, factor)
        self._cache.is_ahead = not self._cache.is_empty

    def _admit(self, runs: Runs) -> None:
        if shared := next((table for table in self._cached if pytorch.has_aliases(table.weight)), None):
            return self._do_without_cache(shared)
        self._batches_without_cache = 0
        leaving, entering = self._cache.admit(runs.keys.where(runs.is_offloaded, -1), runs.left)
        with self._in_kernel():
            if self._cache.is_ahead:
                self._kernels.move(self._group, leaving, False)
            self._kernels.move(self._group, entering, True)

    def _do_without_cache(self, shared: Table) -> None:
        """Taking a view of a weight empties the cache. It stays empty while the view lasts, which no watch can see."""
        self._empty_cache()
        self._batches_without_cache += 1
        if self._batches_without_cache == _PATIENCE:
            log.warning(
                f"Something holds on to a view of {shared.name}, such as its `data` or a state dict, so tables.cache "
                "is not used for now. Keep a copy instead, or read the weight anew each time."
            )

    def _write_back(self) -> None:
        if self._cache.is_ahead:
            with self._working(), self._in_kernel():
                self._kernels.move(self._group, self._cache.keys, False)
            self._cache.is_ahead = False

    def _empty_cache(self) -> None:
        """Write the cache back and empty it, since code that is about to use a weight may also change it."""
        if not self._cache.is_empty:
            self._write_back()
            with self._working():
                self._cache.clear()

    def flush(self) -> None:
        self._write_back()
        self._faults = PendingScalar(self._group.faults)
        self._report_faults()

    def close(self) -> None:
        for stop in self._watches:
            stop()

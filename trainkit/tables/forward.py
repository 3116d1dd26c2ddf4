"""What `nn.Embedding` and `nn.EmbeddingBag` do once they are tables: the same outputs, and no dense gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.base.transfers import send
from trainkit.base.wrappers import Call, Level, Wrapper
from trainkit.errors import TrainkitError
from trainkit.internals import pytorch
from trainkit.tables import whole
from trainkit.tables.optimizer import RowOptimizer
from trainkit.tables.table import Lookup, Table

Stock = nn.Embedding | nn.EmbeddingBag
_NO_ROW = 2**62  # a padding id, for a bag that has none


class _Rows(torch.autograd.Function):
    """Puts looked-up rows into the graph, and keeps their gradient for the table."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, owner: "ByRows", lookup: Lookup, rows: list[Tensor]) -> Tensor:
        ctx.owner, ctx.lookup = owner, lookup
        return rows.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None, None]:
        return ctx.owner.take_gradient(ctx.lookup, grad), None, None, None


class ByRows(Wrapper):
    level = Level.TABLE

    def __init__(self, table: Table, optimizer: RowOptimizer) -> None:
        self.table, self.optimizer, self.store = table, optimizer, optimizer.store_of[table]

    def __call__(self, call: Call, module: Stock, /, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if module.weight is not self.table.weight:  # as under `torch.func.functional_call`
            return call(input, *args, **kwargs)
        if input.dtype not in (torch.int64, torch.int32):
            raise TrainkitError(
                f"The table {self.table.path} was given {input.dtype} ids. "
                "Give the field `dtype: int64` or `category: true`."
            )
        ids, padding = _own_copy(input, self.store.ids_device), -1 if module.padding_idx is None else module.padding_idx
        if isinstance(module, nn.EmbeddingBag):
            return self._bags(module, ids, padding, *args, **kwargs).to(self.table.built_dtype)
        rows = self._rows(Lookup(ids.view(-1), None, padding)).to(self.table.built_dtype)
        return rows if ids.dim() == 1 else rows.view(*ids.shape, self.table.width)

    def _bags(
        self,
        module: nn.EmbeddingBag,
        ids: Tensor,
        padding: int,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        if module.mode != "max" and per_sample_weights is None:
            lookup = _as_bags(module, ids, offsets, padding)
            sums = self._rows(lookup)
            if module.mode == "mean" and lookup.offsets is not None:
                return sums / _bag_sizes(lookup, lookup.offsets).to(sums)
            return sums
        # Torch pools these, from a small table of just the rows in use.
        used, places, padded = _in_use(ids, padding)
        rows = self._rows(Lookup(used, None, padding))
        return F.embedding_bag(
            places.to(rows.device),
            rows,
            None if offsets is None else offsets.to(rows.device, torch.int64),
            mode=module.mode,
            per_sample_weights=None if per_sample_weights is None else per_sample_weights.to(rows),
            include_last_offset=module.include_last_offset,
            padding_idx=padded,
        )

    def _rows(self, lookup: Lookup) -> Tensor:
        table = self.table
        with pytorch.without_subclasses():
            rows = self.store.lookup(table, lookup)
        if not (table.weight.requires_grad and torch.is_grad_enabled()):
            return rows
        table.lookups.append(lookup)
        return _Rows.apply(table.weight, self, lookup, [rows])

    def take_gradient(self, lookup: Lookup, grad: Tensor) -> Tensor | None:
        """Only the trainer's own backward pass goes by rows. Any other gets the stock module's dense gradient."""
        table = self.table
        with pytorch.without_subclasses():
            if (
                self.optimizer.collecting
                and pytorch.is_whole_backward()
                and not pytorch.has_gradient_hooks(table.weight)
            ):
                lookup.add_grad(grad)
                return None
        kept = lookup.ids != lookup.padding
        ids, bags = (each[kept].to(grad.device) for each in (lookup.ids, lookup.bag_of_each_id()))
        if len(table.own) < table.rows:
            whole.refuse(table)
        table.check(ids)
        return grad.new_zeros(table.rows, table.width).index_add(0, ids, grad[bags])


def _own_copy(ids: Tensor, device: torch.device) -> Tensor:
    """Copy the ids. They are needed again for the update, and the model may change its tensor before that."""
    return send(ids, device).to(torch.int64, copy=ids.device == device).contiguous()


def _in_use(ids: Tensor, padding: int) -> tuple[Tensor, Tensor, int | None]:
    """The ids to look up, each given id's place among those, and the padding's."""
    if ids.is_cpu:
        distinct, places = ids.unique(return_inverse=True)
        padded = (distinct == padding).nonzero()
        return distinct, places, int(padded) if len(padded) else None
    count = ids.numel()  # to learn how many are distinct, the host would have to wait for the card
    places = torch.arange(count, device=ids.device).view(ids.shape)
    if padding < 0:
        return ids.view(-1), places, None
    return F.pad(ids.view(-1), (0, 1), value=padding), places.masked_fill(ids == padding, count), count


def _as_bags(module: nn.EmbeddingBag, ids: Tensor, offsets: Tensor | None, padding: int) -> Lookup:
    if ids.dim() == 2 and offsets is None:
        bags, length = ids.shape
        starts = None if length == 1 else torch.arange(bags, device=ids.device) * length
        return Lookup(ids.view(-1), starts, padding, reads_padding=False)
    if ids.dim() != 1 or offsets is None or offsets.dim() != 1:
        raise ValueError("EmbeddingBag takes 2-D ids without offsets, or 1-D ids with 1-D offsets")
    offsets = _own_copy(offsets, ids.device)
    if module.include_last_offset and ids.is_cpu:
        ids, offsets = ids[: int(offsets[-1])], offsets[:-1]
    elif module.include_last_offset:  # rather than wait for its value, make padding of what follows it
        padding = _NO_ROW if padding < 0 else padding
        ids, offsets = ids.masked_fill(torch.arange(len(ids), device=ids.device) >= offsets[-1], padding), offsets[:-1]
    if not len(offsets):
        ids = ids[:0]
    return Lookup(ids, offsets, padding, reads_padding=False)


def _bag_sizes(lookup: Lookup, offsets: Tensor) -> Tensor:
    counted = F.pad((lookup.ids != lookup.padding).cumsum(0), (1, 0))
    starts = counted[offsets.clamp(0, len(lookup.ids))]  # a card reports bad offsets later
    return torch.cat([starts, counted[-1:]]).diff().clamp(min=1).unsqueeze(1)

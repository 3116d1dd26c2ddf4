"""What `nn.Embedding` and `nn.EmbeddingBag` do once they are tables: the same outputs, and no dense gradient."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.base.intercept import intercept
from trainkit.errors import TrainkitError
from trainkit.tables import fused
from trainkit.tables.table import Table, Use

Stock = nn.Embedding | nn.EmbeddingBag


class _Rows(torch.autograd.Function):
    """Puts looked-up rows into the graph, and keeps their gradient for the table."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, use: Use, rows: list[Tensor]) -> Tensor:
        ctx.use = use
        return rows.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.use.add_grad(grad)
        return None, None, None


def attach(module: Stock, table: Table) -> Callable[[], None]:
    def around(
        forward: Any,
        self: Stock,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        if self.weight is not table.weight:  # a copy of the model, such as a weight average
            return (
                forward(self, input)
                if isinstance(self, nn.Embedding)
                else forward(self, input, offsets, per_sample_weights)
            )
        if input.dtype not in (torch.int64, torch.int32):
            raise TrainkitError(
                f"The table {table.path} was given {input.dtype} ids. Give the field `dtype: int64` or `category: "
                "true`."
            )
        ids = input.to("cpu", torch.int64).contiguous()
        padding = -1 if self.padding_idx is None else self.padding_idx
        direct = table.fused and len(table.own) == table.rows
        if isinstance(self, nn.Embedding):
            if not direct:
                rows, places, _ = _distinct_rows(table, ids, padding)
                return F.embedding(places, rows)
            use = Use(ids.view(-1), None, padding)
            rows = _tracked(table, use, fused.pooled(table, use, -1))
            return rows if ids.dim() == 1 else rows.view(*ids.shape, table.width)
        if not direct or self.mode == "max" or per_sample_weights is not None:
            rows, places, local_padding = _distinct_rows(table, ids, padding)
            return F.embedding_bag(
                places,
                rows,
                None if offsets is None else offsets.to(rows.device, torch.int64),
                mode=self.mode,
                per_sample_weights=None if per_sample_weights is None else per_sample_weights.to(rows.device),
                include_last_offset=self.include_last_offset,
                padding_idx=local_padding,
            )
        use = _bags(self, ids, offsets, padding)
        sums = _tracked(table, use, fused.pooled(table, use, padding))
        return sums / _bag_sizes(use) if self.mode == "mean" else sums

    return intercept(module, around)


def _tracked(table: Table, use: Use, rows: Tensor) -> Tensor:
    if not (table.weight.requires_grad and torch.is_grad_enabled()):
        return rows
    table.uses.append(use)
    return _Rows.apply(table.weight, use, [rows])


def _distinct_rows(table: Table, ids: Tensor, padding: int) -> tuple[Tensor, Tensor, int | None]:
    """A small table of just the rows in use, the ids' places in it, and the padding's place."""
    distinct, places = ids.unique(return_inverse=True)
    table.check(distinct)
    rows = _tracked(table, Use(distinct, None, padding), table.fetch(distinct))
    padded = (distinct == padding).nonzero()
    return rows, places.to(rows.device), int(padded) if len(padded) else None


def _bags(module: nn.EmbeddingBag, ids: Tensor, offsets: Tensor | None, padding: int) -> Use:
    if ids.dim() == 2 and offsets is None:
        bags, length = ids.shape
        return Use(ids.view(-1), None if length == 1 else torch.arange(bags, device="cpu") * length, padding)
    if ids.dim() != 1 or offsets is None or offsets.dim() != 1:
        raise ValueError("EmbeddingBag takes 2-D ids without offsets, or 1-D ids with 1-D offsets")
    offsets = offsets.to("cpu", torch.int64).contiguous()
    if module.include_last_offset:
        ids, offsets = ids[: int(offsets[-1])], offsets[:-1]
    return Use(ids, offsets, padding)


def _bag_sizes(use: Use) -> Tensor:
    if use.offsets is None:
        return torch.ones(1, 1)
    counted = F.pad((use.ids != use.padding).cumsum(0), (1, 0))
    return torch.cat([counted[use.offsets], counted[-1:]]).diff().clamp(min=1).unsqueeze(1)

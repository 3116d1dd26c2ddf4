"""A click model in the manner of DLRM: a table for each category, pairwise interactions, and an MLP."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn


class Embeddings(nn.Module):
    """A field of shape [rows] is looked up, and one of shape [rows, ids] is a bag, which is summed."""

    def __init__(self, sizes: Mapping[str, int], dim: int) -> None:
        super().__init__()
        # A column may be called `type` or `items`, and a module has methods of those names.
        self.names = {field: field.replace(".", "_") + "_" * hasattr(self, field) for field in sizes}
        for field, rows in sizes.items():
            self.add_module(self.names[field], nn.EmbeddingBag(rows, dim, mode="sum"))

    def forward(self, fields: Mapping[str, Tensor]) -> Tensor:
        tables = zip(self.names, self.children(), strict=True)
        return torch.stack(
            [_pooled(table, fields[name], fields.get(f"{name}_lengths")) for name, table in tables], dim=1
        )


def _pooled(table: nn.Module, ids: Tensor, lengths: Tensor | None) -> Tensor:
    """Padding is left out, or a row's result would depend on the longest bag in its batch."""
    if lengths is None:
        return table(ids.reshape(len(ids), -1))
    return table(ids[torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]], lengths.cumsum(0) - lengths)


class Tower(nn.Sequential):
    def __init__(self, tables: int, dim: int, numbers: int, hidden: Sequence[int]) -> None:
        widths = [tables * dim + tables * (tables - 1) // 2 + numbers, *hidden]
        layers = [layer for pair in zip(widths, hidden, strict=False) for layer in (nn.Linear(*pair), nn.ReLU())]
        super().__init__(*layers, nn.Linear(widths[-1], 1))

    def forward(self, vectors: Tensor, numbers: Sequence[Tensor]) -> Tensor:  # type: ignore[override]
        features = [vectors.flatten(1), *(each.sign() * each.abs().log1p() for each in numbers)]
        if (tables := vectors.shape[1]) > 1:
            first, second = torch.triu_indices(tables, tables, 1, device=vectors.device)
            features.append((vectors @ vectors.transpose(1, 2))[:, first, second])
        return super().forward(torch.cat(features, dim=1)).squeeze(1)


class ClickModel(nn.Module):
    def __init__(
        self, categories: Mapping[str, int], numbers: int, dim: int = 16, hidden: Sequence[int] = (64,)
    ) -> None:
        super().__init__()
        if not categories:
            raise ValueError("it needs at least one field with `category: true` under data.fields")
        self.embeddings = Embeddings(categories, dim)
        self.tower = Tower(len(categories), dim, numbers, [hidden] if isinstance(hidden, int) else hidden)

    def forward(self, **fields: Tensor) -> Tensor:
        """Returns logits. Fields that have no table are numbers."""
        tables = self.embeddings.names
        ids = {name: each for name, each in fields.items() if name in tables or name.removesuffix("_lengths") in tables}
        others = [each for name, each in fields.items() if name not in ids]
        vectors = self.embeddings(ids)
        return self.tower(vectors, [each.reshape(len(each), -1).float() for each in others])

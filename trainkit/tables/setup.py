"""Finding the modules that `tables.modules` names, and giving them their rows."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.intercept import intercept
from trainkit.base.memory import lazy_zeros
from trainkit.base.world import World
from trainkit.config.paths import label, select, within
from trainkit.config.schema import TablesConfig
from trainkit.errors import TrainkitError
from trainkit.tables import fused
from trainkit.tables.forward import Stock, attach
from trainkit.tables.group import Tables
from trainkit.tables.sharding import Exchange
from trainkit.tables.table import Table

_MOST_ROWS = 2**31


def find(model: nn.Module, patterns: list[str]) -> dict[str, Stock]:
    """A pattern names tables, or modules that contain them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    stock = {path: module for path, module in modules.items() if isinstance(module, Stock)}
    found: set[str] = set()
    for pattern in patterns:
        named = select(pattern, modules, "tables.modules")
        inside = {path for path in stock if any(within(path, each) for each in named)}
        if not inside:
            raise TrainkitError(
                f"tables.modules: {pattern} is a {type(modules[named[0]]).__name__}, and holds no nn.Embedding or "
                "nn.EmbeddingBag. Name only those, or modules that contain them."
            )
        found |= inside
    weights = {id(stock[path].weight) for path in found}
    tables = {path: module for path, module in stock.items() if id(module.weight) in weights}
    for path, module in modules.items():
        if path not in tables and any(id(each) in weights for each in module.parameters(recurse=False)):
            raise TrainkitError(
                f"tables.modules: a table's weight is tied to {label(path)}, which reads all of its rows in each step. "
                "Take that table out of tables.modules, or untie them."
            )
    for path, module in tables.items():
        if problem := _problem(module):
            raise TrainkitError(f"tables.modules: {path} {problem}, so it cannot train row by row. Take it out.")
    return tables


def _problem(module: Stock) -> str | None:
    if getattr(module.forward, "__func__", None) not in (nn.Embedding.forward, nn.EmbeddingBag.forward):
        return "has a forward of its own"
    if module.max_norm is not None or module.scale_grad_by_freq:
        return "uses max_norm or scale_grad_by_freq"
    return f"has more than {_MOST_ROWS:,} rows" if module.num_embeddings > _MOST_ROWS else None


def distinct(modules: Mapping[str, Stock]) -> dict[str, Stock]:
    """One module for each weight."""
    first = {id(module.weight): path for path, module in reversed(list(modules.items()))}
    return {path: module for path, module in modules.items() if path in first.values()}


def make_rows(modules: Mapping[str, Stock], scale: float | None, seed: int, world: World, fill: bool = True) -> None:
    """Leave each module with this process's rows only, made afresh if there is a `scale`."""
    for path, module in distinct(modules).items():
        weight, own = module.weight, world.share(module.num_embeddings)
        if scale is not None:
            rows = lazy_zeros((len(own), module.embedding_dim), torch.float32)
            if fill:
                fused.fill(rows, own.start, path, seed, scale)
                if module.padding_idx is not None and module.padding_idx in own:
                    rows[module.padding_idx - own.start] = 0
            weight.data = rows.to(weight.dtype)
        elif world.size > 1:
            weight.data = lazy_zeros((len(own), module.embedding_dim), weight.dtype).copy_(
                weight.data[own.start : own.stop]
            )


@contextlib.contextmanager
def attached(modules: Mapping[str, Stock], config: TablesConfig, world: World, overlap: bool) -> Iterator[Tables]:
    by_weight = {
        id(module.weight): Table(
            path, module.weight, module.num_embeddings, world.share(module.num_embeddings), config.optimizer
        )
        for path, module in distinct(modules).items()
    }
    tables = list(by_weight.values())
    with contextlib.ExitStack() as stack:
        for module in dict.fromkeys(modules.values()):
            stack.callback(attach(module, by_weight[id(module.weight)]))
        yield Tables(tables, Exchange(tables, world) if tables and world.size > 1 else None, overlap)


@contextlib.contextmanager
def stand_ins(modules: Mapping[str, Stock]) -> Iterator[None]:
    """For trial runs before the rows exist: each id gives made-up values, and the weight is never touched."""

    def around(forward: Any, module: Stock, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        weight, padding = module.weight, module.padding_idx
        ids, places = input.unique(return_inverse=True)
        rows = torch.sin(ids[:, None] + torch.arange(module.embedding_dim) * (ids[:, None] + 1.0)).to(weight.dtype)
        module.__dict__.update(weight=rows.requires_grad_(weight.requires_grad), padding_idx=None)
        try:
            return forward(module, places, *args, **kwargs)
        finally:
            del module.__dict__["weight"]
            module.padding_idx = padding

    with contextlib.ExitStack() as stack:
        for module in dict.fromkeys(modules.values()):
            stack.callback(intercept(module, around))
        yield

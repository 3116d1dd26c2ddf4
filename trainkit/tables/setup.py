"""Finding the modules that `tables.modules` names, and giving them their rows."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainkit.base import mapped
from trainkit.base.memory import lazy_zeros
from trainkit.base.world import World
from trainkit.base.wrappers import Call, Level, Wrapper, wrap
from trainkit.config.paths import Tree, label
from trainkit.config.schema import TablesConfig
from trainkit.errors import TrainkitError
from trainkit.tables import fused, narrowing
from trainkit.tables.forward import ByRows, Stock
from trainkit.tables.optimizer import Cards, RowOptimizer
from trainkit.tables.table import Table

_MOST_ROWS = 2**31
_NO_CARDS = Cards()


def find(model: nn.Module, patterns: list[str]) -> dict[str, Stock]:
    """The tables that patterns name. A pattern may also name a module that contains tables."""
    modules = dict(model.named_modules(remove_duplicate=False))
    stock = {path: module for path, module in modules.items() if isinstance(module, Stock)}
    tree = Tree(modules)
    found: set[str] = set()
    for pattern in patterns:
        named = tree.select(pattern, "tables.modules")
        inside = stock.keys() & {path for each in named for path in tree.subtree(each)}
        if not inside:
            raise TrainkitError(
                f"tables.modules: {pattern} is a {type(modules[named[0]]).__name__}, and holds no nn.Embedding or "
                "nn.EmbeddingBag. Name only those, or modules that contain them."
            )
        found |= inside
    for path in sorted(found):
        _check(path, stock[path])
    weights = {id(stock[path].weight) for path in found}
    tables = {
        path: module for path, module in stock.items() if id(dict(module.named_parameters()).get("weight")) in weights
    }
    for path, module in modules.items():
        if path not in tables and any(id(each) in weights for each in module.parameters(recurse=False)):
            raise TrainkitError(
                f"tables.modules: a table's weight is tied to {label(path)}, which reads all of its rows in each step. "
                "Take that table out of tables.modules, or untie them."
            )
    for path, module in tables.items():
        _check(path, module)
    return tables


def _check(path: str, module: Stock) -> None:
    if problem := _problem(module):
        raise TrainkitError(f"tables.modules: {path} {problem}, so it cannot train row by row. Take it out.")


def _problem(module: Stock) -> str | None:
    if getattr(module.forward, "__func__", None) not in (nn.Embedding.forward, nn.EmbeddingBag.forward):
        return "has a forward of its own"
    if "weight" not in dict(module.named_parameters()):
        return "computes its weight, as a parametrized or pruned module does"
    if module.max_norm is not None or module.scale_grad_by_freq:
        return "uses max_norm or scale_grad_by_freq"
    return f"has more than {_MOST_ROWS:,} rows" if module.num_embeddings > _MOST_ROWS else None


def distinct(modules: Mapping[str, Stock]) -> dict[str, Stock]:
    """One module for each weight."""
    first = {id(module.weight): path for path, module in reversed(list(modules.items()))}
    return {path: module for path, module in modules.items() if path in first.values()}


def narrow(modules: Mapping[str, Stock], config: TablesConfig, is_real: bool) -> Callable[[], None]:
    """Apply `tables.dtype`. Returns what undoes it, for a caller who goes on using the model."""
    if config.dtype and not modules:
        raise TrainkitError("tables.dtype is set, but there are no tables. Name them in tables.modules, or remove it.")
    weights = [module.weight for module in distinct(modules).values()] if config.dtype else []
    originals = {} if is_real else {weight: weight.data for weight in weights}  # a plan leaves the values alone
    narrowing.narrow(weights, keep_values=is_real and config.init_scale is None)

    def undo() -> None:
        for weight, values in originals.items():
            weight.data = values
        narrowing.widen(weights)

    return undo


def make_rows(modules: Mapping[str, Stock], scale: float | None, seed: int, world: World, fill: bool = True) -> None:
    """Leave each module with this process's rows only, made afresh if there is a `scale`."""
    for path, module in distinct(modules).items():
        weight, own = module.weight, world.share(module.num_embeddings)
        if scale is not None:
            rows = lazy_zeros((len(own), module.embedding_dim), weight.dtype)
            if fill:
                fused.fill(rows, own.start, path, seed, scale)
                if module.padding_idx is not None and module.padding_idx in own:
                    rows[module.padding_idx - own.start] = 0
            weight.data = rows
        elif world.size > 1:
            weight.data = lazy_zeros((len(own), module.embedding_dim), weight.dtype).copy_(
                weight.data[own.start : own.stop]
            )


@contextlib.contextmanager
def attached(
    modules: Mapping[str, Stock],
    config: TablesConfig,
    world: World,
    overlap: bool,
    cards: Cards = _NO_CARDS,
    seed: int = 0,
) -> Iterator[RowOptimizer]:
    tables = {}
    for path, module in distinct(modules).items():
        weight, rows = module.weight, module.num_embeddings
        tables[weight] = Table(path, weight, rows, world.share(rows), config.optimizer, seed, path in cards.offloaded)
    optimizer = RowOptimizer(list(tables.values()), config.lr, world, overlap, cards)
    with contextlib.ExitStack() as stack:
        for module in dict.fromkeys(modules.values()):
            stack.callback(wrap(module, ByRows(tables[module.weight], optimizer)))
        stack.callback(optimizer.close)
        yield optimizer


class _StandIn(Wrapper):
    level = Level.TABLE

    def __call__(self, call: Call, module: Stock, /, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        weight, padding = module.weight, module.padding_idx
        ids, places = input.unique(return_inverse=True)
        rows = torch.sin(ids[:, None] + torch.arange(module.embedding_dim) * (ids[:, None] + 1.0)).to(weight.dtype)
        vars(module).update(weight=rows.requires_grad_(weight.requires_grad), padding_idx=None)
        try:
            return call(places, *args, **kwargs)
        finally:
            del vars(module)["weight"]
            module.padding_idx = padding


def use_stand_ins(modules: Mapping[str, Stock]) -> None:
    """Make each id give made-up values. Probes need this, since they run before the rows exist."""
    for module in dict.fromkeys(modules.values()):
        weight = module.weight
        weight.data = weight.new_zeros((), dtype=narrowing.built_dtype(weight)).expand_as(weight)
        wrap(module, _StandIn())


def join_shards(model: nn.Module, world: World) -> None:
    """Give every process the whole of each table again, for a caller who goes on using the model."""
    for module in model.modules():
        if not isinstance(module, Stock) or "weight" not in dict(module.named_parameters()):
            continue
        if any(world.gather(len(module.weight) < module.num_embeddings)):
            rows = lazy_zeros((module.num_embeddings, module.embedding_dim), module.weight.dtype)
            own = world.share(len(rows))
            rows[own.start : own.stop] = module.weight.data
            for rank in range(world.size):
                run = world.share(len(rows), rank)
                dist.broadcast(rows[run.start : run.stop].view(torch.uint8), rank)
            place = mapped.of if mapped.is_mapped(module.weight) else Tensor.to
            module.weight.data = place(rows, module.weight.device)

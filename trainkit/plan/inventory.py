"""Which tensors each module holds, registered or not, and which modules must stay together."""

import contextlib
import functools
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.nested import is_record, nbytes
from trainkit.config.paths import Tree, label, lineage
from trainkit.errors import TrainkitError
from trainkit.internals.pytorch import MODULE_BOOKKEEPING, storage_key

_DEPTH = 4  # of containers and closures within an attribute


@dataclass(frozen=True)
class Inventory:
    modules: dict[str, nn.Module]  # a shared module appears under each of its paths
    tensors: dict[str, list[Tensor]]  # each tensor once, under the first module that holds it
    bonds: list[tuple[list[str], str]]  # paths that need one device, and why
    hidden: list[str]  # attributes holding modules that torch does not know of

    @property
    def model(self) -> nn.Module:
        return self.modules[""]

    @functools.cached_property
    def tree(self) -> Tree:
        return Tree(self.modules)

    @functools.cached_property
    def holders(self) -> set[str]:
        """Modules with tensors of their own."""
        return {path for path, own in self.tensors.items() if own} | {p for paths, _ in self.bonds for p in paths}

    def holders_within(self, path: str) -> list[str]:
        return [each for each in self.tree.subtree(path) if each in self.holders]

    @functools.cached_property
    def sizes(self) -> dict[str, tuple[int, int]]:
        """Parameters and bytes of each subtree."""
        totals = dict.fromkeys(self.modules, (0, 0))
        for path, own in self.tensors.items():
            count = sum(tensor.numel() for tensor in own if isinstance(tensor, nn.Parameter))
            length = sum(map(nbytes, own))
            for ancestor in lineage(path):
                totals[ancestor] = totals[ancestor][0] + count, totals[ancestor][1] + length
        return totals


def take_inventory(model: nn.Module) -> Inventory:
    modules = dict(model.named_modules(remove_duplicate=False))
    tensors: dict[str, list[Tensor]] = {path: [] for path in modules}
    sharers: dict[int, dict[str, str]] = {}
    seen = {id(module) for module in modules.values()}
    for path, module in modules.items():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise TrainkitError(
                    f"model: {label(path)} has no values for its {name}, because it is lazy or on the meta device. "
                    "Give the module its sizes, or run it once in the function that builds the model."
                )
            sharers.setdefault(storage_key(tensor), {}).setdefault(path, name)
            if id(tensor) not in seen:
                seen.add(id(tensor))
                tensors[path].append(tensor)

    hidden = []
    for path, module in modules.items():
        for name in sorted(vars(module).keys() - MODULE_BOOKKEEPING):
            for found in _reachable(vars(module)[name], seen, _DEPTH):
                if isinstance(found, Tensor):
                    tensors[path].append(found)
                elif next(found.parameters(), None) is not None:
                    hidden.append(f"{path}.{name}".lstrip("."))

    bonds = [(list(names), f"share their {next(iter(names.values()))}") for names in sharers.values() if len(names) > 1]
    for path, module in modules.items():
        if isinstance(module, torch.jit.ScriptModule) and next(module.children(), None) is not None:
            bonds.append(
                ([name for name, _ in module.named_modules(prefix=path)], "are compiled by TorchScript as one")
            )
    return Inventory(modules, tensors, bonds, list(dict.fromkeys(hidden)))


def loose_tensors(holder: Any, known: set[int]) -> list[Tensor]:
    """Tensors that a function or object holds, other than those whose ids are `known`."""
    return [found for found in _reachable(holder, set(known), _DEPTH) if isinstance(found, Tensor)]


def _reachable(value: Any, seen: set[int], depth: int) -> Iterator[Tensor | nn.Module]:
    if depth < 0 or id(value) in seen or isinstance(value, str | int | float | type | None):
        return
    seen.add(id(value))
    if isinstance(value, Tensor | nn.Module):
        yield value
    else:
        for item in _contents(value):
            yield from _reachable(item, seen, depth - 1)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set | deque):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return list(getattr(value.__self__, "__dict__", {}).values())
    if isinstance(value, types.FunctionType):
        held = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not bound yet
                held.append(cell.cell_contents)
        return held
    if callable(value) or is_record(value) or isinstance(value, types.SimpleNamespace):
        return list(getattr(value, "__dict__", {}).values())
    return []

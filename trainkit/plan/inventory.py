"""Which tensors each module holds, registered or not, and which modules must stay together."""

import contextlib
import functools
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit.base.nested import is_record, nbytes
from trainkit.config.paths import Tree, label, lineage
from trainkit.errors import TrainkitError
from trainkit.internals.lightning import COPIES
from trainkit.internals.pytorch import MODULE_BOOKKEEPING, storage_key

_DEPTH = 4  # of containers and closures within an attribute


class _Slot(NamedTuple):
    path: str
    name: str
    tensor: Tensor


@dataclass(frozen=True)
class Inventory:
    modules: dict[str, nn.Module]  # a shared module appears under each of its paths
    tensors: dict[str, list[Tensor]]  # each tensor once, under the first module that holds it
    bonds: list[tuple[list[str], str]]  # paths that need one device, and why
    ties: dict[Tensor, list[str]]  # each parameter that several modules hold, and their paths; it lives with the first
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
        sharers = [*(paths for paths, _ in self.bonds), *self.ties.values()]
        return {path for path, own in self.tensors.items() if own}.union(*sharers)

    def replicas(self, layout: Mapping[str, torch.device]) -> dict[str, list[Tensor]]:
        """The tied parameters that each module needs replicas of, because they live on another device."""
        found: dict[str, list[Tensor]] = {}
        for parameter, (home, *others) in self.ties.items():
            for path in others:
                if home in layout and layout.get(path, layout[home]) != layout[home]:
                    found.setdefault(path, []).append(parameter)
        return found

    def holders_within(self, path: str) -> list[str]:
        return [inner for inner in self.tree.subtree(path) if inner in self.holders]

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
    sharers: dict[int, list[_Slot]] = {}  # by storage
    seen = {id(module) for module in modules.values()}
    for path, module in modules.items():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise TrainkitError(
                    f"model: {label(path)} has no values for its {name}, because it is lazy or on the meta device. "
                    "Give the module its sizes, or run it once in the function that builds the model."
                )
            sharers.setdefault(storage_key(tensor), []).append(_Slot(path, name, tensor))
            if id(tensor) not in seen:
                seen.add(id(tensor))
                tensors[path].append(tensor)

    hidden = []
    for path, module in modules.items():
        for name in sorted(vars(module).keys() - MODULE_BOOKKEEPING - COPIES):
            for found in _reachable(vars(module)[name], seen, _DEPTH):
                if isinstance(found, Tensor):
                    tensors[path].append(found)
                elif next(found.parameters(), None) is not None:
                    hidden.append(f"{path}.{name}".lstrip("."))

    bonds, ties = _bonds_and_ties(modules, sharers.values())
    for path, module in modules.items():
        if isinstance(module, torch.jit.ScriptModule) and next(module.children(), None) is not None:
            bonds.append(
                ([name for name, _ in module.named_modules(prefix=path)], "are compiled by TorchScript as one")
            )
    return Inventory(modules, tensors, bonds, ties, list(dict.fromkeys(hidden)))


def _bonds_and_ties(
    modules: Mapping[str, nn.Module], sharers: Iterable[list[_Slot]]
) -> tuple[list[tuple[list[str], str]], dict[Tensor, list[str]]]:
    """Modules that hold the very same dense parameter are tied. Any others that share memory must stay together."""
    bonds, ties = [], {}
    for slots in sharers:
        first, paths = slots[0], list(dict.fromkeys(slot.path for slot in slots))
        if len(paths) < 2:
            continue
        is_parameter = isinstance(first.tensor, nn.Parameter) and first.tensor.layout == torch.strided
        if not is_parameter or any(slot.tensor is not first.tensor for slot in slots):
            bonds.append((paths, f"share the memory of their {first.name}"))
            continue
        ties[first.tensor] = paths
        by_module: dict[nn.Module, list[str]] = {}
        for path in paths:
            by_module.setdefault(modules[path], []).append(path)
        bonds += [(aliases, "are one module") for aliases in by_module.values() if len(aliases) > 1]
    return bonds, ties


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

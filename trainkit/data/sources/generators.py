"""The random generators that a dataset, a sampler or a collate function holds, so that a checkpoint can keep them."""

import collections
import contextlib
import functools
import logging
import random
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

_KINDS = np.random.Generator, np.random.RandomState, random.Random, torch.Generator
_PLAIN = str, bytes, int, float, type(None), torch.Tensor, np.ndarray, np.generic, types.ModuleType, logging.Logger
_METHODS = "__getitem__", "__getitems__", "__iter__", "__call__"  # that may use a global variable
_LONGEST = 256  # a longer list is taken for the data itself
_MOST_OBJECTS = 20_000

States = dict[str, tuple[str, Any]]  # for each generator's path, its kind and its state


def global_generators() -> dict[str, Any]:
    python: Any = random.random
    numpy: Any = np.random.rand
    return {"python": python.__self__, "numpy": numpy.__self__, "torch": torch.default_generator}


class Generators:
    """The generators that can be reached from some objects, by their attributes, items and closures."""

    def __init__(self, **holders: Any) -> None:
        self._holders = holders
        self.find()

    def __bool__(self) -> bool:
        return bool(self.found)

    def find(self) -> None:
        """Look again. The user's code may have made new ones."""
        self.found: dict[str, Any] = {}
        self._objects: dict[str, Any] = {}
        waiting = collections.deque(self._holders.items())
        seen = {id(each) for each in global_generators().values()}
        while waiting and len(seen) < _MOST_OBJECTS:
            path, value = waiting.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            self._objects[path] = value
            if not isinstance(value, _KINDS):
                waiting += ((f"{path}.{key}", part) for key, part in _parts(value) if not isinstance(part, _PLAIN))
            elif not isinstance(value, random.SystemRandom):
                self.found[path] = value

    def states(self) -> States:
        return states_of(self.found)

    def restore(self, states: States) -> None:
        if not states:
            return
        self.find()
        for path in states.keys() - self.found.keys():  # a dataset may make its generator when it is first read
            holder, _, name = path.rpartition(".")
            if isinstance(attributes := _attributes(self._objects.get(holder)), dict) and attributes.get(name) is None:
                attributes[name] = self.found[path] = _new_generator(*states[path])
        restore(self.found, states)

    def seed(self, *numbers: int) -> None:
        for index, generator in enumerate(self.found.values()):
            seed = int(np.random.SeedSequence([*numbers, index]).generate_state(1)[0])
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            else:
                generator.seed(seed)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        found = self.found
        states = states_of(found)
        try:
            yield
        finally:
            restore(found, states)


def states_of(generators: Mapping[str, Any]) -> States:
    return {path: _state_of(generator) for path, generator in generators.items()}


def _state_of(generator: Any) -> tuple[str, Any]:
    if isinstance(generator, np.random.Generator):
        return "Generator", generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return "RandomState", generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return "torch", generator.get_state().numpy()  # a tensor would leave a worker through shared memory
    return "python", generator.getstate()


def restore(generators: Mapping[str, Any], states: States) -> None:
    for path in generators.keys() & states.keys():
        generator, (kind, state) = generators[path], states[path]
        if kind == "Generator":
            generator.bit_generator.state = state
        elif kind == "python":
            generator.setstate(state)
        else:
            generator.set_state(torch.tensor(state) if kind == "torch" else state)


def _new_generator(kind: str, state: Any) -> Any:
    if kind in ("torch", "python"):
        return torch.Generator() if kind == "torch" else random.Random()
    known = np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64
    bits = next(each for each in known if each.__name__ == state["bit_generator"])()
    return np.random.Generator(bits) if kind == "Generator" else np.random.RandomState(bits)


def _attributes(value: Any) -> Mapping[str, Any]:
    """The object's own attributes, without running any `__getattr__`."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return types.MappingProxyType({})


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items()) if len(value) <= _LONGEST else ()
    if isinstance(value, list | tuple):
        return enumerate(value) if len(value) <= _LONGEST or isinstance(value[0], Dataset) else ()
    if isinstance(value, functools.partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return [("self", value.__self__), ("func", value.__func__)]
    if isinstance(value, types.FunctionType):
        return _variables(value)
    if isinstance(value, type):
        own = [(name, each) for name, each in vars(value).items() if name in _METHODS or isinstance(each, _KINDS)]
        return [*own, *enumerate(value.__bases__)]
    is_ours = type(value).__module__.startswith("trainkit.") and not isinstance(value, Dataset)
    return () if is_ours else [*_attributes(value).items(), ("__class__", type(value))]


def _variables(function: types.FunctionType) -> Iterator[tuple[Any, Any]]:
    """A function's defaults, its closure, and the global objects that it names."""
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            yield name, cell.cell_contents
    for name in function.__code__.co_names:
        if not isinstance(value := function.__globals__.get(name), type | types.FunctionType):
            yield name, value

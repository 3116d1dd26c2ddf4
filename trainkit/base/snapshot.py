"""The state of some modules at one moment, to see what their code changes or to run it again from there."""

import contextlib
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from trainkit.internals import pytorch

_DEPTH = 4  # of containers and objects within an attribute
_LONGEST = 1000  # a longer container is data, such as a vocabulary
_MISSING = object()
Container = dict[Any, Any] | list[Any]
Found = dict[int, tuple[Container, str | None]]  # with the attribute that each is in; None for a module's own


class Snapshot:
    """Holds the values of `tensors`, and what the attributes of `module` and of `objects` refer to."""

    def __init__(self, module: nn.Module, tensors: Iterable[Tensor], objects: Iterable[Any] = ()) -> None:
        found: Found = {}
        for submodule in module.modules():
            for slots in (vars(submodule), pytorch.buffer_slots(submodule)):
                if isinstance(slots, dict):
                    found[id(slots)] = slots, None
            for name in vars(submodule).keys() - pytorch.MODULE_BOOKKEEPING:
                _find_containers(vars(submodule)[name], f"the attribute {name}", found, _DEPTH)
        for value in objects:
            _find_containers(value, f"a {type(value).__name__} that it is given", found, _DEPTH)
        self._containers = [(container, _contents(container)) for container, _ in found.values()]
        self._labels = [label for _, label in found.values()]
        self.values = {tensor: tensor.detach().clone() for tensor in tensors}

    def changes(self) -> list[str]:
        """The attributes and objects that refer to something else now, in words. Tensors' values are not compared."""
        return [
            label or f"the attribute {key}"
            for (container, contents), label in zip(self._containers, self._labels, strict=True)
            for key in _changed_keys(contents, container)
        ]

    def restore(self) -> None:
        """Go back to the snapshot for good."""
        _put_back(self._containers, {})
        for tensor, values in self.values.items():
            tensor.data.copy_(values)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Go back to the snapshot for the block, and return to the present state afterwards."""
        contents = [(container, _contents(container)) for container, _ in self._containers]
        data = {tensor: tensor.data for tensor in self.values}
        try:
            _put_back(self._containers, {tensor: value.clone() for tensor, value in self.values.items()})
            yield
        finally:
            _put_back(contents, data)


def _find_containers(value: Any, label: str, found: Found, depth: int) -> None:
    if not depth or callable(value) or isinstance(value, Tensor | types.ModuleType):
        return
    held = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    if id(held) in found or len(held) > _LONGEST:
        return
    if type(held) in (dict, list):
        found[id(held)] = held, label  # type: ignore[assignment]
    for item in held.values() if isinstance(held, dict) else held:
        _find_containers(item, label, found, depth - 1)


def _contents(container: Container) -> Container:
    return dict(container) if isinstance(container, dict) else list(container)


def _changed_keys(before: Container, after: Container) -> list[Any]:
    old, new = (held if isinstance(held, Mapping) else dict(enumerate(held)) for held in (before, after))
    return [key for key in {**old, **new} if not _is_same(old.get(key, _MISSING), new.get(key, _MISSING))]


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, int | float | str) and type(old) is type(new) and old == new)


def _put_back(containers: list[tuple[Container, Any]], data: dict[Tensor, Tensor]) -> None:
    for container, contents in containers:
        if isinstance(container, list):
            container[:] = contents
        else:
            container.update(contents)
            for key in container.keys() - contents.keys():
                del container[key]
    for tensor, values in data.items():
        tensor.data = values

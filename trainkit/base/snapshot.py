"""The state of some modules at one moment, so that their code can run again from there."""

import contextlib
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from trainkit.internals import pytorch

_DEPTH = 4  # of containers and objects within an attribute
_LONGEST = 1000  # a longer container is data, such as a vocabulary
Container = dict[Any, Any] | list[Any]


class Snapshot:
    """Holds the values of `tensors`, and what the attributes of `module` and of `objects` refer to."""

    def __init__(self, module: nn.Module, tensors: Iterable[Tensor], objects: Iterable[Any] = ()) -> None:
        found: dict[int, Container] = {}
        for each in module.modules():
            found |= {id(slots): slots for slots in (vars(each), pytorch.buffer_slots(each)) if isinstance(slots, dict)}
            for name in vars(each).keys() - pytorch.MODULE_BOOKKEEPING:
                _find_containers(vars(each)[name], found, _DEPTH)
        for each in objects:
            _find_containers(each, found, _DEPTH)
        self._containers = [(container, _contents(container)) for container in found.values()]
        self.values = {tensor: tensor.detach().clone() for tensor in tensors}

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


def _find_containers(value: Any, found: dict[int, Container], depth: int) -> None:
    if not depth or callable(value) or isinstance(value, Tensor | types.ModuleType):
        return
    held = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    if id(held) in found or len(held) > _LONGEST:
        return
    if type(held) in (dict, list):
        found[id(held)] = held  # type: ignore[assignment]
    for item in held.values() if isinstance(held, dict) else held:
        _find_containers(item, found, depth - 1)


def _contents(container: Container) -> Container:
    return dict(container) if isinstance(container, dict) else list(container)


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

"""One hollow training step on the CPU, recorded so that it can be costed under any placement."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainkit.base.nested import tensors
from trainkit.plan.hollow import Hollow
from trainkit.plan.inventory import Inventory, storage_key

HOST = "<host>"  # owns the batch


@dataclass
class Block:
    """The life of one allocation."""

    owner: str  # the module on whose device it is made
    bytes: int
    born: int
    died: int | None = None
    is_gradient: bool = False  # of a parameter
    readers: dict[str, tuple[int, int]] = field(default_factory=dict)  # module -> first time, and bytes read


@dataclass
class Trace:
    blocks: list[Block] = field(default_factory=list)
    order: list[str] = field(default_factory=list)  # modules as they were first called
    end: int = 0


def record(inventory: Inventory, losses: Sequence[Callable[[], Tensor]], kept: Any) -> Trace:
    """Run each loss forward and backward. `kept` holds the batch, which is on the host throughout."""
    recorder = _Recorder(inventory, tensors(kept))
    parameters = list(inventory.modules[""].parameters())
    before = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        with recorder.following(), recorder:
            for loss in losses:
                value = loss()
                if value.requires_grad:
                    value.backward()
                del value
        recorder.finish([parameter.grad for parameter in parameters if parameter.grad is not None])
    finally:
        for parameter, grad in zip(parameters, before, strict=True):
            parameter.grad = grad
    return recorder.trace


class _Recorder(Hollow):
    def __init__(self, inventory: Inventory, batch: list[Tensor]) -> None:
        super().__init__()
        self.inventory, self.trace, self.time = inventory, Trace(), 0
        self.weights = {storage_key(each): path for path, own in inventory.tensors.items() for each in own}
        self.live: dict[int, Block] = {}
        self.current = HOST
        self.by_node: dict[int, str] = {}
        for tensor in batch:
            self._born(tensor, HOST)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Computation follows the data: it belongs to the last module with tensors that was entered."""

        def entered(module: torch.nn.Module, _: Any) -> None:
            path = paths.get(id(module))
            if path is not None:
                self.trace.order.append(path)
                if path in self.inventory.holders and next(module.children(), None) is None:
                    self.current = path

        paths = {id(module): path for path, module in reversed(self.inventory.modules.items())}
        with torch.nn.modules.module.register_module_forward_pre_hook(entered):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.time += 1
        inputs = tensors((args, kwargs))
        node = torch._C._current_autograd_node()
        if node is not None:
            owner = self.current = self.by_node.get(node._sequence_nr(), self._owner_of(inputs))
        else:
            weight = next(
                (self.weights[key] for key in map(storage_key, inputs) if key in self.weights), None
            )
            owner = self.current = self.current if weight is None or func.is_view else weight
            self.by_node.setdefault(torch.autograd._get_sequence_nr() - 1, owner)
        for tensor in () if func.is_view else inputs:
            if (block := self.live.get(storage_key(tensor))) and block.owner != owner:
                block.readers.setdefault(owner, (self.time, min(block.bytes, tensor.nbytes)))
        for tensor in tensors(result):
            self._born(tensor, owner)
        return result

    def _owner_of(self, inputs: list[Tensor]) -> str:
        return next(
            (self.live[key].owner for key in map(storage_key, inputs) if key in self.live), self.current
        )

    def _born(self, tensor: Tensor, owner: str) -> None:
        key = storage_key(tensor)
        if tensor.layout == torch.strided and key not in self.live and key not in self.weights:
            self.live[key] = Block(owner, tensor.untyped_storage().nbytes(), self.time)
            self.trace.blocks.append(self.live[key])
            weakref.finalize(tensor.untyped_storage(), self._died, key)

    def _died(self, key: int) -> None:
        if block := self.live.pop(key, None):
            block.died = self.time + 1

    def finish(self, gradients: list[Tensor]) -> None:
        for key in map(storage_key, gradients):
            if key in self.live:
                self.live[key].is_gradient = True
        self.trace.end = self.time + 1
        self.trace.order = list(dict.fromkeys(self.trace.order))
        self.live = {}

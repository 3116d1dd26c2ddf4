"""One shape-only training step on the CPU, recorded so that it can be costed under any placement."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.nested import tensors
from trainkit.config.paths import lineage
from trainkit.internals import pytorch
from trainkit.internals.pytorch import storage_key
from trainkit.plan.inventory import Inventory
from trainkit.plan.shape_only import ShapeOnly

Site = tuple[str, str]  # the innermost running module that has tensors below it, and the last whose tensors were used
HOST: Site = "<host>", "<host>"  # where the batch is


@dataclass
class Block:
    """The life of one allocation."""

    owner: Site
    bytes: int
    born: int
    died: int | None = None
    is_gradient: bool = False  # of a parameter
    readers: dict[Site, tuple[int, int]] = field(default_factory=dict)  # the first time, and the bytes read


@dataclass
class Trace:
    blocks: list[Block] = field(default_factory=list)
    order: list[str] = field(default_factory=list)  # modules as they were first called
    end: int = 0
    ids: Counter[str] = field(default_factory=Counter)  # given to each embedding, in a micro-batch


def record(inventory: Inventory, losses: Sequence[Callable[[], Tensor]], kept: Any) -> Trace:
    """Run each loss forward and backward. `kept` holds the batch, which is on the host throughout.

    This fills the model with made-up values, so call it only in a probe.
    """
    recorder = _Recorder(inventory, tensors(kept))
    inventory.model.zero_grad()
    with recorder.following(), recorder:
        for loss in losses:
            value = loss()
            if value.requires_grad:
                value.backward()
            del value
    recorder.finish([parameter.grad for parameter in inventory.model.parameters() if parameter.grad is not None])
    for path in recorder.trace.ids:
        recorder.trace.ids[path] //= len(losses)
    return recorder.trace


class _Recorder(ShapeOnly):
    def __init__(self, inventory: Inventory, batch: list[Tensor]) -> None:
        super().__init__()
        self.inventory, self.trace, self.time = inventory, Trace(), 0
        self.weights = {storage_key(each): path for path, own in inventory.tensors.items() for each in own}
        self.live: dict[int, Block] = {}
        self.scopes, self.latest = [HOST[0]], HOST[1]
        self.site = HOST
        self.by_node: dict[int, Site] = {}
        for tensor in batch:
            self._born(tensor, HOST)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        paths = {id(module): path for path, module in reversed(self.inventory.modules.items())}
        weighty = {ancestor for path in self.inventory.holders for ancestor in lineage(path)}

        def entered(module: nn.Module, args: tuple[Any, ...]) -> None:
            path = paths.get(id(module), HOST[0])
            self.scopes.append(path if path in weighty else self.scopes[-1])
            self.trace.order.append(path)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                self.trace.ids[path] += sum(each.numel() for each in tensors(args[:1]))

        def left(*_: Any) -> None:
            self.scopes.pop()

        hooks = torch.nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(entered),
            hooks.register_module_forward_hook(left, always_call=True),
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.time += 1
        inputs = [] if func.is_view else tensors((args, kwargs))
        node = pytorch.running_node()
        if node is None or len(self.scopes) > 1:  # the forward pass, or a recomputation
            is_leaf = self.scopes[-1] in self.inventory.holders
            used = (self.weights[key] for key in map(storage_key, inputs) if key in self.weights)
            self.latest = next(used, self.scopes[-1] if is_leaf else self.latest)
            self.site = self.scopes[-1], self.latest
            self.by_node.setdefault(pytorch.latest_node(), self.site)
        else:
            self.site = self.by_node.get(node, self.site)
        for tensor in inputs:
            if (block := self.live.get(storage_key(tensor))) and block.owner != self.site:
                first, count = block.readers.get(self.site, (self.time, 0))
                block.readers[self.site] = first, max(count, min(block.bytes, tensor.nbytes))
        for tensor in tensors(result):
            self._born(tensor, self.site)
        return result

    def _born(self, tensor: Tensor, owner: Site) -> None:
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

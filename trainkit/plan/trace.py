"""One shape-only training step on the CPU, recorded so that it can be costed under any placement."""

import contextlib
import inspect
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.frames import is_users
from trainkit.base.nested import tensors
from trainkit.config.paths import lineage
from trainkit.config.schema import RatesConfig
from trainkit.internals import operators, pytorch
from trainkit.internals.pytorch import storage_key
from trainkit.plan.inventory import Inventory
from trainkit.plan.shape_only import ShapeOnly

Site = tuple[str, str]  # the innermost running module that has tensors below it, and the last whose tensors were used
HOST: Site = "<host>", "<host>"  # where the batch is
_COPIES_TO_HOST = {"cpu", "numpy", "tolist"}  # methods that run no operator for a tensor that is there already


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
    # The rest is for a pipeline, and describes the first micro-batch.
    end_of_forward: int = 0
    seconds: dict[Site, float] = field(default_factory=dict)  # of a card, for both passes
    flows: set[tuple[Site, Site]] = field(default_factory=set)  # of values that need a gradient
    reads: dict[tuple[Site, str], None] = field(default_factory=dict)  # by the host: of whose value, and in which line


def record(inventory: Inventory, losses: Sequence[Callable[[], Tensor]], kept: Any, rates: RatesConfig | None) -> Trace:
    """Run each loss forward and backward. `kept` holds the batch, which is on the host throughout.

    With `rates`, also record what a pipeline needs to know.

    This fills the model with made-up values, so call it only in a probe.
    """
    recorder = _Recorder(inventory, tensors(kept))
    recorder.timing = _Timing(recorder, rates, tensors(kept)) if rates else None
    inventory.model.zero_grad()
    with recorder.following(), recorder:
        for loss in losses:
            with recorder.timing.forward_pass() if recorder.timing else contextlib.nullcontext():
                value = loss()
            if value.requires_grad:
                value.backward()
            del value
            recorder.timing = None
    recorder.finish([parameter.grad for parameter in inventory.model.parameters() if parameter.grad is not None])
    for path in recorder.trace.ids:
        recorder.trace.ids[path] //= len(losses)
    return recorder.trace


class _Recorder(ShapeOnly):
    def __init__(self, inventory: Inventory, batch: list[Tensor]) -> None:
        super().__init__()
        self.inventory, self.trace, self.time = inventory, Trace(), 0
        self.weights = {storage_key(tensor): path for path, own in inventory.tensors.items() for tensor in own}
        parents = {above for path in inventory.holders for above in lineage(path) if above != path}
        self.leaves = set(inventory.holders) - parents
        self.live: dict[int, Block] = {}
        self.scopes, self.latest = [HOST[0]], HOST[1]
        self.site = HOST
        self.by_node: dict[int, Site] = {}
        self.sharers = {storage_key(weight): paths for weight, paths in inventory.ties.items()}
        self.timing: _Timing | None = None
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
                self.trace.ids[path] += sum(ids.numel() for ids in tensors(args[:1]))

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
            is_leaf = self.scopes[-1] in self.leaves
            weights = (each for each in inputs if storage_key(each) in self.weights)
            used = (self._holder_in_use(storage_key(each)) for each in weights if self._attracts(each, func, inputs))
            self.latest = next(used, self.scopes[-1] if is_leaf else self.latest)
            self.site = self.scopes[-1], self.latest
            self.by_node.setdefault(pytorch.latest_node(), self.site)
        else:
            self.site = self.by_node.get(node, self.site)
        for tensor in inputs:
            if (block := self.live.get(storage_key(tensor))) and block.owner != self.site:
                first, count = block.readers.get(self.site, (self.time, 0))
                block.readers[self.site] = first, max(count, min(block.bytes, tensor.nbytes))
        if self.timing:
            self.timing.note(func, args, kwargs or {}, result)
        for tensor in tensors(result):
            self._born(tensor, self.site)
        return result

    def _attracts(self, weight: Tensor, operator: Any, inputs: list[Tensor]) -> bool:
        """Whether the data goes to this weight. As in routing, a scale or a loss's class weights come to the data."""
        is_scale = torch.Tag.pointwise in operator.tags and weight.numel() < max(map(Tensor.numel, inputs))
        is_vector = weight.dim() <= 1 and not isinstance(weight, nn.Parameter)
        return self.latest == HOST[1] or not (is_scale or is_vector)

    def _holder_in_use(self, key: int) -> str:
        return self.scopes[-1] if self.scopes[-1] in self.sharers.get(key, ()) else self.weights[key]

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


class _Timing:
    """Records each site's work, the flows between sites, and the values that the forward pass reads on the host."""

    def __init__(self, recorder: _Recorder, rates: RatesConfig, batch: list[Tensor]) -> None:
        self._recorder, self._trace, self._rates = recorder, recorder.trace, rates
        self._from_batch = weakref.WeakSet(tensor.untyped_storage() for tensor in batch if _is_dense(tensor))
        self._is_forward = False

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        self._is_forward = True
        sys.setprofile(self._watch_calls)
        try:
            yield
        finally:
            sys.setprofile(None)
            self._is_forward, self._trace.end_of_forward = False, self._recorder.time

    def note(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        site, inputs = self._recorder.site, tensors((args, kwargs))
        if operators.launches_kernel(operator):
            seconds = operators.seconds(operator, args, kwargs, result, self._rates)
            self._trace.seconds[site] = self._trace.seconds.get(site, 0) + seconds
        if not self._is_forward or operator.is_view:
            return
        for tensor in inputs:
            if tensor.requires_grad and (block := self._recorder.live.get(storage_key(tensor))):
                self._trace.flows.add((block.owner, site))
        for tensor in operators.values_read(operator, args):
            self._note_read(tensor, inspect.currentframe())
        if inputs and all(map(self._is_from_batch, inputs)) and "device" not in kwargs:
            self._from_batch.update(tensor.untyped_storage() for tensor in tensors(result) if _is_dense(tensor))

    def _is_from_batch(self, tensor: Tensor) -> bool:
        """Such a tensor is on the host, until a module that is all on one card is given it."""
        return _is_dense(tensor) and tensor.untyped_storage() in self._from_batch

    def _watch_calls(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in _COPIES_TO_HOST and isinstance(function.__self__, Tensor):
            self._note_read(function.__self__, frame)

    def _note_read(self, tensor: Tensor, frame: FrameType | None) -> None:
        recorder, block = self._recorder, self._recorder.live.get(storage_key(tensor))
        if type(recorder.inventory.modules.get(recorder.scopes[-1])) in (nn.Embedding, nn.EmbeddingBag):
            return  # the probe's stand-in for a table reads its ids, and the table itself does not
        made_at = block.owner if block else (recorder.scopes[-1], recorder.latest)
        site = (recorder.scopes[-1], HOST[1]) if self._is_from_batch(tensor) else made_at
        for caller, line in traceback.walk_stack(frame):
            if is_users(caller.f_code.co_filename):
                self._trace.reads[site, f"{caller.f_code.co_filename}:{line}"] = None
                return


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided

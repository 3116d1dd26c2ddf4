"""Finding the modules that DataParallel may split, by running a real batch whole and in halves."""

import contextlib
import contextvars
import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit.base import randomness, wrappers
from trainkit.base.devices import CPU
from trainkit.base.nested import is_record, leaves, map_tensors, tensors
from trainkit.base.snapshot import Snapshot
from trainkit.config.paths import label, parent, within
from trainkit.data.sources.source import Batch, Source
from trainkit.errors import TrainkitError, one_line
from trainkit.internals import pytorch
from trainkit.parallel.dp import Arguments, containers, dense_buffers, rows_of
from trainkit.plan.shape_only import ShapeOnly, forget_large_values
from trainkit.probes.built import BuiltModel
from trainkit.probes.process import ProbeFailed
from trainkit.probes.steady import agree, steadily

log = logging.getLogger(__name__)
_PROBE_ROWS = 6
_CALLS_KEPT = 3  # of each module
_WORTHWHILE = 0.02  # of the model's work
Layout = Mapping[str, torch.device]


class Verdict(NamedTuple):
    is_wrapped: bool
    reason: str


def choose(built: BuiltModel, source: Source | None, layout: Layout, offloaded: Collection[str]) -> dict[str, Verdict]:
    """Decide which modules DataParallel may replicate. Replicas of `offloaded` weights would fill the cards."""
    if source is None:
        raise TrainkitError("parallel.mode=dp tries a real batch to see what it may wrap. Set data.train.")
    rows = min(_PROBE_ROWS, source.reading.batch_size)

    def read() -> list[Batch]:
        if built.config.command == "plan":
            forget_large_values(built.inventory)
        return source.peek(rows)

    try:
        verdicts = built.probe(functools.partial(_choose, layout, offloaded), read)
    except ProbeFailed as failure:
        raise TrainkitError(
            f"parallel.mode=dp runs {rows} samples on the CPU to see what it may wrap, and that failed with {failure}. "
            "Run without parallel.mode=dp to see the traceback, or use parallel.mode=ddp."
        ) from failure
    if not any(verdict.is_wrapped for verdict in verdicts.values()):
        log.warning("parallel.mode=dp found no module that it can wrap. The plan says why.")
    return verdicts


def _choose(layout: Layout, offloaded: Collection[str], built: BuiltModel, batches: list[Batch]) -> dict[str, Verdict]:
    def decide() -> dict[str, Verdict]:
        judge = _Judge(built, layout, offloaded, batches[0][0].fields)
        verdicts = judge.decide()
        if judge.model_notices([path for path, verdict in verdicts.items() if verdict.is_wrapped]):
            judge.tries_each_in_model = True  # which takes a forward pass for each, so it is done only now
            verdicts = judge.decide()
        return verdicts

    with ShapeOnly() if built.config.command == "plan" else contextlib.nullcontext():
        return steadily(built.model, decide)


class _Judge:
    """Records what each module is given in one forward pass, and replays those calls."""

    def __init__(self, built: BuiltModel, layout: Layout, offloaded: Collection[str], fields: Any) -> None:
        self.built, self.inventory, self.layout, self.fields = built, built.inventory, layout, fields
        self.tries_each_in_model = False
        compiled = [path for top in built.selected("compile") for path in self.inventory.tree.subtree(top)]
        self.batch_norms = built.batch_norms()
        self.excluded = {
            **dict.fromkeys(built.tables, "is a table"),
            **dict.fromkeys(compiled, "is under trainer.compile"),
            **dict.fromkeys(self.inventory.holders.intersection(offloaded), "has its weights offloaded"),
            **dict.fromkeys(self.inventory.replicas(layout), "has a weight that is tied to another device's"),
            **dict.fromkeys(self.batch_norms, "is a batch norm, which must see the whole batch"),
        }
        self.calls: dict[int, list[Arguments]] = defaultdict(list)
        self.load: Counter[int] = Counter()
        with contextlib.ExitStack() as stack:
            for module in built.model.modules():  # unbound, because scripted modules refuse the method
                stack.enter_context(nn.Module.register_forward_pre_hook(module, self._record, with_kwargs=True))
            built.run(fields)

    def _record(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if len(self.calls[id(module)]) < _CALLS_KEPT:
            self.calls[id(module)].append(map_tensors(Tensor.clone, (args, kwargs)))
        inputs = [tensor for tensor in tensors((args, kwargs)) if tensor.dim()]
        vectors = max((tensor.numel() // max(tensor.shape[-1], 1) for tensor in inputs), default=1)
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            self.load[id(module)] += vectors * sum(weight.numel() for weight in module.parameters(recurse=False))

    def decide(self) -> dict[str, Verdict]:
        patterns = self.built.config.parallel.modules
        if not isinstance(patterns, list):
            return self._largest_within("", _WORTHWHILE)
        verdicts: dict[str, Verdict] = {}
        named = self.inventory.tree.select_all(patterns, "parallel.modules")
        for path in (path for path in named if not any(within(path, other) for other in set(named) - {path})):
            if any(within(norm, path) and norm != path for norm in self.batch_norms):
                verdicts |= self._largest_within(path, 0)
            elif obstacle := self._obstacle(path):
                raise TrainkitError(
                    f"parallel.modules: DataParallel cannot wrap {label(path)}, because {obstacle}. "
                    "Name other modules, use parallel.modules=auto, or use parallel.mode=ddp."
                )
            else:
                verdicts[path] = Verdict(True, "named in parallel.modules")
        return verdicts

    def _largest_within(self, top: str, least_work: float) -> dict[str, Verdict]:
        verdicts: dict[str, Verdict] = {}
        for path in self.inventory.tree.subtree(top):
            is_open = path == top or (parent(path) in verdicts and not verdicts[parent(path)].is_wrapped)
            if not is_open or not self.inventory.sizes[path][0]:
                continue
            if obstacle := self._obstacle(path):
                verdicts[path] = Verdict(False, f"not wrapped: {obstacle}")
            elif self._share_of_work(path) < least_work:
                verdicts[path] = Verdict(False, "not wrapped: too little work to be worth it")
            else:
                verdicts[path] = Verdict(True, "its rows are independent")
        return verdicts

    def _share_of_work(self, path: str) -> float:
        own = sum(self.load[id(module)] for module in self.inventory.modules[path].modules())
        return own / max(self.load.total(), 1)

    def _obstacle(self, path: str) -> str | None:
        module = self.inventory.modules[path]
        places = {self.layout[holder] for holder in self.inventory.holders_within(path)} or {self.layout[path]}
        if len(places) > 1:
            return f"it is spread over {' and '.join(sorted(map(str, places)))}, not on one accelerator"
        if places == {CPU}:
            return "it is on the cpu, not an accelerator"
        for inner, reason in self.excluded.items():
            if within(inner, path):
                return f"{label(inner)} {reason}"
        if isinstance(module, nn.RNNBase):
            return "a recurrent module's state has layers, not rows, on its first axis"
        if not self.calls[id(module)]:
            return "it is not called as a whole"
        for call in self.calls[id(module)]:
            if fault := _split_fault(module, call):
                return fault
        if self.tries_each_in_model and self.model_notices([path]):
            return "splitting it changes the model's result, as when a hook collects what is computed inside it"
        return None

    def model_notices(self, paths: Collection[str]) -> bool:
        """Whether the model's result changes when these modules are split, although their own outputs do not."""
        if not paths:
            return False
        self._result_with_split([])  # takes up whatever the replayed calls have left in hooks and globals
        whole = self._result_with_split([])
        with contextlib.suppress(Exception):
            if _all_agree(whole, self._result_with_split(paths)):
                return False
        self._result_with_split([])
        return _all_agree(whole, self._result_with_split([]))  # or else no two runs agree, and nothing can be told

    def _result_with_split(self, paths: Collection[str]) -> list[Tensor]:
        model = self.built.model
        with Snapshot(model, dense_buffers(model)).rewound(), randomness.seeded(0), contextlib.ExitStack() as stack:
            for module in {self.inventory.modules[path] for path in paths}:
                stack.callback(wrappers.wrap(module, _InHalves()))
            result = self.built.run(map_tensors(Tensor.clone, self.fields))
        return tensors((result.loss, result.output))


def _all_agree(ones: list[Tensor], others: list[Tensor]) -> bool:
    return len(ones) == len(others) and all(map(agree, ones, others))


def _halves(rows: int) -> tuple[slice, slice]:
    return slice(rows // 2), slice(rows // 2, None)


def _rows(call: Arguments, rows: slice) -> Arguments:
    return map_tensors(lambda tensor: tensor[rows].clone(), call)


class _InHalves(wrappers.Wrapper):
    """DataParallel, on the CPU. Each half has empty context variables, as the thread of a replica has."""

    level = wrappers.Level.DATA_PARALLEL

    def __call__(self, call: wrappers.Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        rows = rows_of((args, kwargs))
        if isinstance(rows, str) or rows < 2:
            return call(*args, **kwargs)
        first, second = (_rows((args, kwargs), half) for half in _halves(rows))
        with Snapshot(module, dense_buffers(module)).rewound():
            output = contextvars.Context().run(call, *first[0], **first[1])
        rest = iter(tensors(contextvars.Context().run(call, *second[0], **second[1])))
        return map_tensors(lambda tensor: torch.cat([tensor, next(rest)]), output)


class _Replay(NamedTuple):
    output: Any
    buffers: list[Tensor]  # as the call left them
    changes: list[str]  # to attributes and inputs


def _replay(module: nn.Module, call: Arguments, rows: slice) -> _Replay:
    """Run a module as a replica would: from the state that it has now, and without its own hooks."""
    args, kwargs = _rows(call, rows)
    inputs = {tensor: pytorch.version(tensor) for tensor in tensors((args, kwargs))}
    snapshot = Snapshot(module, dense_buffers(module), [*args, *kwargs.values()])
    with snapshot.rewound():
        output = module.forward(*args, **kwargs)
        changes, buffers = snapshot.changes(), [buffer.clone() for buffer in dense_buffers(module)]
    if any(pytorch.version(tensor) != version for tensor, version in inputs.items()):
        changes.append("its input in place")
    return _Replay(output, buffers, changes)


def _fingerprints(module: nn.Module) -> dict[str, tuple[Any, ...]]:
    """What tells that a parameter was changed, even through `data`, without a copy of it."""
    dense = {name: weight for name, weight in module.named_parameters() if weight.layout == torch.strided}
    return {
        name: (weight.untyped_storage(), pytorch.version(weight), repr(weight.detach().sum().item()))
        for name, weight in dense.items()
    }


def _split_fault(module: nn.Module, call: Arguments) -> str | None:
    """Why this call cannot be split by rows, if it cannot."""
    rows = rows_of(call)
    if isinstance(rows, str):
        return rows
    if rows < 2:
        return "it is given a single row, which cannot be split"
    before = _fingerprints(module)
    try:
        whole = _replay(module, call, slice(None))
    except Exception as error:
        return f"it fails when it is called again ({one_line(error)[:100]})"
    changed = [f"the parameter {name}" for name, mark in _fingerprints(module).items() if mark != before.get(name)]
    if changes := whole.changes + changed:
        return f"its forward writes {changes[0]}, which replicas cannot share"
    if not _gathers(whole.output):
        return "its output holds something other than tensors in tuples, lists and dicts, which cannot be gathered"
    if any(tensor.dim() == 0 for tensor in tensors(whole.output)):
        return "it returns one value for all its rows, such as a loss"
    try:
        first, second = (_replay(module, call, half) for half in _halves(rows))
        joined = [torch.cat(pair) for pair in zip(tensors(first.output), tensors(second.output), strict=True)]
    except Exception as error:
        return f"it fails on half of its rows ({one_line(error)[:100]})"
    if not _all_agree(tensors(whole.output), joined):
        return "its rows affect each other: split in two, they give another result"
    names = [name for name, buffer in module.named_buffers() if buffer.layout == torch.strided]
    for name, after_whole, *after_halves in zip(names, whole.buffers, first.buffers, second.buffers, strict=True):
        if not all(_is_identical(after_whole, buffer) for buffer in after_halves):
            return f"its forward updates the buffer {name} from its rows, so it must see them all"
    return None


def _is_identical(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())


def _gathers(output: Any) -> bool:
    is_plain = all(isinstance(leaf, Tensor | None) for leaf in leaves(output))
    return is_plain and not any(is_record(item) and not isinstance(item, dict) for _, item in containers([output]))

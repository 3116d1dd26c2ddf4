"""Finding the modules that DataParallel may split, by running a real batch whole and in parts."""

import contextlib
import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit.base.devices import CPU
from trainkit.base.nested import is_record, leaves, map_tensors, tensors
from trainkit.base.snapshot import Snapshot
from trainkit.config.paths import label, parent, within
from trainkit.data.sources.source import Batch, Source
from trainkit.errors import TrainkitError, one_line
from trainkit.parallel.dp import Arguments, containers, rows_of
from trainkit.plan.shape_only import ShapeOnly
from trainkit.probes.built import BuiltModel
from trainkit.probes.process import ProbeFailed
from trainkit.probes.splitting import warn_of_batch_norm, warn_of_buffers
from trainkit.probes.steady import agree, steadily

log = logging.getLogger(__name__)
_PROBE_ROWS = 6
_WORTHWHILE = 0.02  # of the model's work
_PLAIN = (bool, int, float, str, type(None), Tensor)
Layout = Mapping[str, torch.device]


class Verdict(NamedTuple):
    is_wrapped: bool
    reason: str
    buffers: tuple[str, ...] = ()  # that depend on the rows, so that the first replica's differ from the batch's


def choose(built: BuiltModel, source: Source | None, layout: Layout, offloaded: Collection[str]) -> dict[str, Verdict]:
    """Decide which modules DataParallel may replicate. Replicas of `offloaded` weights would fill the cards."""
    if source is None:
        raise TrainkitError("parallel.mode=dp tries a real batch to see what it may wrap. Set data.train.")
    rows = min(_PROBE_ROWS, source.reading.batch_size)
    try:
        verdicts = built.probe(functools.partial(_choose, layout, offloaded), lambda: source.peek(rows))
    except ProbeFailed as failure:
        raise TrainkitError(
            f"parallel.mode=dp runs {rows} samples on the CPU to see what it may wrap, and that failed with {failure}. "
            "Run without parallel.mode=dp to see the traceback, or use parallel.mode=ddp."
        ) from failure
    wrapped = [path for path, verdict in verdicts.items() if verdict.is_wrapped]
    if built.trains and (norms := [each for each in built.batch_norms() if any(within(each, up) for up in wrapped)]):
        warn_of_batch_norm(norms[0], "replica", "the first replica's running statistics are kept")
    if buffers := [name for verdict in verdicts.values() for name in verdict.buffers]:
        warn_of_buffers(buffers, "parallel.mode=dp")
    if not wrapped:
        log.warning("parallel.mode=dp found no module that it can wrap. The plan says why.")
    return verdicts


def _choose(layout: Layout, offloaded: Collection[str], built: BuiltModel, batches: list[Batch]) -> dict[str, Verdict]:
    def decide() -> dict[str, Verdict]:
        judge, wanted = _Judge(built, layout, offloaded, batches[0][0].fields), built.config.parallel.modules
        return judge.named(wanted) if isinstance(wanted, list) else judge.largest()

    with ShapeOnly() if built.config.command == "plan" else contextlib.nullcontext():
        return steadily(built.model, decide)


class _Judge:
    def __init__(self, built: BuiltModel, layout: Layout, offloaded: Collection[str], fields: Any) -> None:
        self.inventory, self.layout = built.inventory, layout
        compiled = built.selected("compile")
        self.excluded = dict.fromkeys(built.tables, "is a table") | {
            path: "is under trainer.compile" for each in compiled for path in self.inventory.tree.subtree(each)
        }
        self.excluded |= {path: "has its weights offloaded" for path in offloaded if path in self.inventory.holders}
        self.calls: dict[int, list[Arguments]] = defaultdict(list)
        self.load: Counter[int] = Counter()
        with contextlib.ExitStack() as stack:
            for module in built.model.modules():  # unbound, because scripted modules refuse the method
                stack.enter_context(nn.Module.register_forward_pre_hook(module, self._called, with_kwargs=True))
            built.run(fields)

    def _called(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if len(self.calls[id(module)]) < 3:
            self.calls[id(module)].append(map_tensors(Tensor.clone, (args, kwargs)))
        rows = max(
            (each.numel() // max(each.shape[-1], 1) for each in tensors((args, kwargs)) if each.dim()), default=1
        )
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            self.load[id(module)] += rows * sum(each.numel() for each in module.parameters(recurse=False))

    def named(self, patterns: list[str]) -> dict[str, Verdict]:
        verdicts, named = {}, self.inventory.tree.select_all(patterns, "parallel.modules")
        for path in (path for path in named if not any(within(path, other) for other in set(named) - {path})):
            if obstacle := self.obstacle(path):
                raise TrainkitError(
                    f"parallel.modules: DataParallel cannot wrap {label(path)}, because {obstacle}. "
                    "Name other modules, use parallel.modules=auto, or use parallel.mode=ddp."
                )
            verdicts[path] = Verdict(True, "named in parallel.modules", self.changed_buffers(path))
        return verdicts

    def largest(self) -> dict[str, Verdict]:
        verdicts: dict[str, Verdict] = {}
        for path in self.inventory.modules:
            is_open = not path or (parent(path) in verdicts and not verdicts[parent(path)].is_wrapped)
            if not is_open or not self.inventory.sizes[path][0]:
                continue
            if obstacle := self.obstacle(path):
                verdicts[path] = Verdict(False, f"not wrapped: {obstacle}")
            elif self.work(path) < _WORTHWHILE:
                verdicts[path] = Verdict(False, "not wrapped: too little work to be worth it")
            else:
                verdicts[path] = Verdict(True, "its rows are independent", self.changed_buffers(path))
        return verdicts

    def changed_buffers(self, path: str) -> tuple[str, ...]:
        module = self.inventory.modules[path]
        call = self.calls[id(module)][0]
        whole, half = (_run(module, call, part).buffers for part in (slice(None), slice(int(rows_of(call)) // 2)))
        return tuple(f"{path}.{name}".lstrip(".") for name in whole if not agree(whole[name], half[name]))

    def work(self, path: str) -> float:
        return sum(self.load[id(each)] for each in self.inventory.modules[path].modules()) / max(self.load.total(), 1)

    def obstacle(self, path: str) -> str | None:
        module = self.inventory.modules[path]
        places = {self.layout[each] for each in self.inventory.holders_within(path)} or {self.layout[path]}
        if len(places) > 1:
            return f"it is spread over {' and '.join(sorted(map(str, places)))}, not on one accelerator"
        if places == {CPU}:
            return "it is on the cpu, not an accelerator"
        if reason := next((f"{label(each)} {why}" for each, why in self.excluded.items() if within(each, path)), None):
            return reason
        if isinstance(module, nn.RNNBase):
            return "a recurrent module's state has layers, not rows, on its first axis"
        if not self.calls[id(module)]:
            return "it is not called as a whole"
        return next(filter(None, (_split_fault(module, call) for call in self.calls[id(module)])), None)


class _Run(NamedTuple):
    output: Any
    buffers: dict[str, Tensor]
    written: list[str]  # attributes and buffers that were assigned to


def _attributes(module: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    found = (
        (each, item) for each in module.modules() for item in (*vars(each).items(), *each.named_buffers(recurse=False))
    )
    return {(each, name): value for each, (name, value) in found if isinstance(value, _PLAIN)}


def _run(module: nn.Module, call: Arguments, rows: slice) -> _Run:
    """Run a module as a replica would: from the state that it has now, and without its own hooks."""
    args, kwargs = map_tensors(lambda each: each[rows].clone(), call)
    with Snapshot(module, (each for each in module.buffers() if each.layout == torch.strided)).rewound():
        before = _attributes(module)
        output = module.forward(*args, **kwargs)
        written = [
            name
            for (owner, name), value in _attributes(module).items()
            if value is not (old := before.get((owner, name))) and (isinstance(value, Tensor) or value != old)
        ]
        buffers = {name: each.clone() for name, each in module.named_buffers() if each.layout == torch.strided}
    return _Run(output, buffers, written)


def _split_fault(module: nn.Module, call: Arguments) -> str | None:
    rows = rows_of(call)
    if isinstance(rows, str):
        return rows
    if rows < 2:
        return "it is given a single row, which cannot be split"
    whole, _, written = _run(module, call, slice(None))
    if written:
        return f"its forward writes the attribute {written[0]}, which would be lost with the replica"
    try:
        parts = [tensors(_run(module, call, part).output) for part in (slice(rows // 2), slice(rows // 2, None))]
    except Exception as error:
        return f"it fails on half of its rows ({one_line(error)[:100]})"
    if not _gathers(whole):
        return "its output holds something other than tensors in tuples, lists and dicts, which cannot be gathered"
    if any(each.dim() == 0 for each in tensors(whole)):
        return "it returns one value for all its rows, such as a loss"
    if not all(
        agree(full, torch.cat(halves)) if _stackable(halves) else False
        for full, *halves in zip(tensors(whole), *parts, strict=False)
    ):
        return "its rows affect each other: split in two, they give another result"
    return None


def _stackable(halves: Collection[Tensor]) -> bool:
    return len({each.shape[1:] for each in halves}) == 1


def _gathers(output: Any) -> bool:
    plain = all(isinstance(leaf, Tensor | None) for leaf in leaves(output))
    return plain and not any(is_record(item) and not isinstance(item, dict) for _, item in containers([output]))

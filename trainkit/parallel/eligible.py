"""Finding the modules that DataParallel may split, by running a real batch whole and in parts."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.devices import CPU
from trainkit.base.nested import is_record, leaves, map_tensors, slots, tensors
from trainkit.config.paths import label, parent, select_all, within
from trainkit.errors import TrainkitError, one_line
from trainkit.parallel.trial import agree, attributes, batch_norms, steady
from trainkit.plan.inventory import Inventory
from trainkit.plan.plan import Parallel

log = logging.getLogger(__name__)
_WORTHWHILE = 0.02  # of the model's work
Call = tuple[tuple[Any, ...], dict[str, Any]]


def choose(
    inventory: Inventory,
    layout: Mapping[str, torch.device],
    wanted: str | list[str],
    excluded: Mapping[str, str],
    run: Callable[[], object],
) -> dict[str, tuple[Parallel, str]]:
    """A decision and its reason for each module considered. `excluded` says why some can be in no replica."""
    model = inventory.modules[""]
    decisions: dict[str, tuple[Parallel, str]] = {}
    with steady(model):
        judge = _Judge(inventory, layout, excluded, run)
        if isinstance(wanted, list):
            named = select_all(wanted, inventory.modules, "parallel.modules")
            for path in (path for path in named if not any(within(path, other) for other in set(named) - {path})):
                if obstacle := judge.obstacle(path):
                    raise TrainkitError(
                        f"parallel.modules: DataParallel cannot wrap {label(path)}, because {obstacle}. "
                        "Name other modules, use parallel.modules=auto, or use parallel.mode=ddp."
                    )
                decisions[path] = "dp", "named in parallel.modules"
        else:
            for path in inventory.modules:
                searching = not path or decisions.get(parent(path), ("dp", ""))[0] != "dp"
                if searching and inventory.sizes[path][0] and judge.work(path) >= _WORTHWHILE:
                    obstacle = judge.obstacle(path)
                    decisions[path] = (
                        ("none", f"not wrapped: {obstacle}") if obstacle else ("dp", "its rows are independent")
                    )
                elif searching and inventory.sizes[path][0]:
                    decisions[path] = (
                        "none",
                        f"not wrapped: {judge.obstacle(path) or 'too little work to be worth it'}",
                    )
    wrapped = [path for path, (kind, _) in decisions.items() if kind == "dp"]
    if norms := [path for path in batch_norms(model) if any(within(path, each) for each in wrapped)]:
        warn_of_batch_norm(norms[0], "replica", "the first replica's running statistics are kept")
    if not wrapped:
        log.warning("parallel.mode=dp found no module that it can wrap. The plan says why.")
    return decisions


def warn_of_batch_norm(path: str, part: str, kept: str) -> None:
    log.warning(
        f"{path} is a batch norm, so each {part} normalises by its own rows and {kept}. The result differs from "
        "the whole batch's; GroupNorm and LayerNorm have no such effect."
    )


class _Judge:
    def __init__(
        self,
        inventory: Inventory,
        layout: Mapping[str, torch.device],
        excluded: Mapping[str, str],
        run: Callable[[], object],
    ) -> None:
        self.inventory, self.layout, self.excluded = inventory, layout, excluded
        self.calls: dict[int, list[Call]] = defaultdict(list)
        self.load: Counter[int] = Counter()

        def called(module: nn.Module, args: Any, kwargs: Any) -> None:
            if len(self.calls[id(module)]) < 3:
                self.calls[id(module)].append(map_tensors(Tensor.clone, (args, kwargs)))
            rows = max(
                (each.numel() // max(each.shape[-1], 1) for each in tensors((args, kwargs)) if each.dim()), default=1
            )
            if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
                self.load[id(module)] += rows * sum(each.numel() for each in module.parameters(recurse=False))

        modules = inventory.modules[""].modules()
        hooks = [nn.Module.register_forward_pre_hook(module, called, with_kwargs=True) for module in modules]
        try:
            run()
        finally:
            for hook in hooks:
                hook.remove()

    def work(self, path: str) -> float:
        return sum(self.load[id(each)] for each in self.inventory.modules[path].modules()) / max(self.load.total(), 1)

    def obstacle(self, path: str) -> str | None:
        module = self.inventory.modules[path]
        places = {self.layout[each] for each in self.inventory.holders if within(each, path)} or {self.layout[path]}
        if len(places) > 1:
            return f"it is spread over {' and '.join(sorted(map(str, places)))}, not on one accelerator"
        if places == {CPU}:
            return "it is on the cpu, not an accelerator"
        if reason := next((f"{each} {why}" for each, why in self.excluded.items() if within(each, path)), None):
            return reason
        if isinstance(module, nn.RNNBase):
            return "a recurrent module's state has layers, not rows, on its first axis"
        if not self.calls[id(module)]:
            return "it is not called as a whole"
        return next(filter(None, (_split_fault(module, call) for call in self.calls[id(module)])), None)


def rows_of(call: Call) -> int | str:
    """The number of rows that a call's arguments share, or why they don't split by row."""
    lengths = {len(each) if each.dim() else None for each in tensors(call)}
    if None in lengths or len(lengths) != 1:
        shapes = ", ".join(str(list(each.shape)) for each in tensors(call)) or "no tensors"
        return f"its inputs ({shapes}) do not share a first axis of rows"
    rows = lengths.pop() or 0
    for name, value in _containers({**dict(enumerate(call[0])), **call[1]}):
        if is_record(value) and not isinstance(value, dict) and tensors(value):
            return f"its input {name} is a dataclass, which DataParallel does not split"
        if (
            isinstance(value, list | tuple)
            and len(value) == rows > 1
            and not tensors(value)
            and (isinstance(value, list) or isinstance(value[0], str))
        ):
            return f"its input {name} is a list with an item for each row, which every replica would get whole"
    return rows


def _containers(value: Any) -> list[tuple[Any, Any]]:
    return [pair for key, item in slots(value) for pair in [(key, item), *_containers(item)]]


def _split_fault(module: nn.Module, call: Call) -> str | None:
    rows = rows_of(call)
    if isinstance(rows, str):
        return rows
    if rows < 2:
        return "it is given a single row, which cannot be split"

    def output(part: slice) -> Any:
        args, kwargs = map_tensors(lambda each: each[part].clone(), call)
        return module(*args, **kwargs)

    before = [attributes(each) for each in module.modules()]
    whole = output(slice(None))
    for old, new in zip(before, map(attributes, module.modules()), strict=True):
        if written := [
            name
            for name in new
            if new[name] is not old.get(name) and (isinstance(new[name], Tensor) or new[name] != old.get(name))
        ]:
            return f"its forward writes the attribute {written[0]}, which would be lost with the replica"
    try:
        parts = [tensors(output(part)) for part in (slice(rows // 2), slice(rows // 2, None))]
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
    return plain and not any(is_record(item) and not isinstance(item, dict) for _, item in _containers([output]))

"""The plan, as people read it."""

import functools
from collections.abc import Iterator

import yaml

from trainkit.base.devices import CPU
from trainkit.config.paths import parent
from trainkit.errors import size
from trainkit.plan.plan import ModulePlan, Plan
from trainkit.report.text import columns

_MOST_CHILDREN = 8


def _place(module: ModulePlan) -> str:
    return f"{module.compute}, {module.offload} offloaded" if module.offload else str(module.compute)


def tree(plan: Plan) -> str:
    """The plan as a tree, which opens only modules whose parts differ, and folds runs of like neighbours."""
    children: dict[str, list[str]] = {path: [] for path in plan.modules}
    for path, module in plan.modules.items():
        if path and (module.bytes or module.named or module.has_replica):
            children[parent(path)].append(path)

    @functools.cache
    def layouts(path: str) -> set[tuple[str, str]]:
        module = plan.modules[path]
        has_own = not children[path] or module.bytes > sum(plan.modules[child].bytes for child in children[path])
        own: set[tuple[str, str]] = (
            {(_place(module), module.parallel.mode)} if has_own or module.parallel.replicas else set()
        )
        return own if module.parallel.replicas else own.union(*map(layouts, children[path]))

    def rows(run: list[str], depth: int) -> Iterator[list[str]]:
        path, found, modules = run[0], layouts(run[0]), [plan.modules[sibling] for sibling in run]
        name = " .. ".join(dict.fromkeys(sibling.rpartition(".")[2] for sibling in (path, run[-1]))) or "model"
        device, parallel = next(iter(found)) if len(found) == 1 else ("", "none")
        leaf = path
        while children[leaf] and _place(plan.modules[leaf]) != device:
            leaf = children[leaf][0]
        why = [plan.modules[leaf].reason * bool(device), modules[0].parallel.reason]
        counts = f"{sum(module.parameters for module in modules):,}", size(sum(module.bytes for module in modules))
        yield [
            "  " * depth + name,
            device + f" ({parallel})" * (parallel != "none"),
            *counts,
            "; ".join(filter(None, why)),
        ]
        if len(found) > 1 or not path:
            runs: list[list[str]] = []
            for child in children[path]:
                foldable = len(children[path]) > _MOST_CHILDREN or child.rpartition(".")[2].isdigit()
                if foldable and runs and len(layouts(child)) == 1 and layouts(child) == layouts(runs[-1][0]):
                    runs[-1].append(child)
                else:
                    runs.append([child])
            for siblings in runs:
                yield from rows(siblings, depth + 1)

    return columns([["module", "device", "parameters", "bytes", "why"], *rows([""], 0)], right=(2, 3))


def memory(plan: Plan) -> str:
    rows = [["device", "parameters", "gradients", "optimizer", "activations", "peak", "fits"]]
    for device, use in (item for item in plan.estimate.memory.items() if item[1].peak):
        verdict = (
            "no limit given" if use.capacity is None else f"{'yes' if use.fits else 'NO'}, has {size(use.capacity)}"
        )
        rows.append(
            [
                str(device),
                *map(size, (use.parameters, use.gradients, use.optimizer, use.activations, use.peak)),
                verdict,
            ]
        )
    traffic = f"Traffic per step: {plan.estimate.copies} copies between devices, {size(plan.estimate.copied_bytes)}."
    return "\n".join([columns(rows, right=range(1, 6)), traffic, *_offloading(plan)])


def pipeline(plan: Plan) -> str:
    stages = sorted(plan.estimate.stages.items(), key=lambda item: (-item[1].in_flight, str(item[0])))
    rows = [[str(card), str(stage.in_flight), f"{stage.idle:.0%}"] for card, stage in stages]
    lines = [
        columns([["pipeline", "micro-batches in flight", "idle"], *rows], right=(1, 2)),
        "Idle shares show the shape of the schedule, from each card's arithmetic and bytes, if the host never waits.",
    ]
    return "\n".join([*lines, *(f"The host waits: {wait}." for wait in plan.estimate.host_waits)])


def _offloading(plan: Plan) -> Iterator[str]:
    estimate = plan.estimate
    if registered := estimate.memory[CPU].registered:
        yield (
            f"Offloaded: {size(registered)} of registered host memory, and about {size(estimate.offloaded_bytes)} "
            "more traffic per step, before any cache."
        )
    for card, use in estimate.memory.items():
        if use.cache:
            yield f"The peak of {card} includes {size(use.cache)} for hot rows (tables.cache)."


def describe(plan: Plan, with_memory: bool) -> str:
    sections = [tree(plan)]
    if with_memory:
        sections.append(memory(plan))
    if plan.estimate.stages:
        sections.append(pipeline(plan))
    if len(plan.chosen) > 1 or (plan.chosen and with_memory):
        sections.append(
            "To keep this choice, paste it into the recipe:\n"
            + yaml.safe_dump({"placement": plan.chosen}, sort_keys=False).rstrip()
        )
    return "\n\n".join(sections)

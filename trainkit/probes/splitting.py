"""Refusing to split the batches of a model whose rows affect each other, or whose state would notice."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn

from trainkit.config.paths import label
from trainkit.data.sources.source import Batch, Source
from trainkit.engine import buffers
from trainkit.engine.engine import Engine
from trainkit.errors import TrainkitError
from trainkit.probes import state
from trainkit.probes.built import BuiltModel
from trainkit.probes.halves import Finding, compare
from trainkit.probes.placed import ModelInPlace
from trainkit.probes.process import ProbeFailed
from trainkit.tasks.task import BatchInfo
from trainkit.tasks.terms import Tested

log = logging.getLogger(__name__)
_PROBE_ROWS = 7  # in parts of 4 and 3, so that a count and a constant can be told apart


class Checked(NamedTuple):
    tested: Tested | None = None
    is_put_off: bool = False  # until the model is placed

    @property
    def changing(self) -> Sequence[str]:
        return self.tested.changing if self.tested else ()


def check_splitting(built: BuiltModel, source: Source, processes: int) -> Checked:
    config = built.config
    micro_batches, batch_size = config.trainer.micro_batches, source.reading.batch_size
    if batch_size < processes:
        raise TrainkitError(
            f"data.batch_size={batch_size} is less than the {processes} processes. The batch size is global: they "
            f"share one batch. Raise it to at least {processes}."
        )
    if processes == micro_batches == 1 or batch_size == 1 or config.parallel.allow_coupled:
        return Checked()
    if built.trains and micro_batches > 1 and (norms := built.batch_norms()):
        log.info(f"As in any loop that accumulates, {norms[0]} and other batch norms see one micro-batch at a time.")
    if config.command == "check":
        return Checked()
    if built.trains and processes > 1:
        _refuse_max_norm(built)
    try:
        return _test(built, source, processes)
    except ProbeFailed as failure:
        log.info(f"The model cannot run alone on the CPU ({failure}), so its batches are tested where it lives.")
        return Checked(is_put_off=True)


def _refuse_max_norm(built: BuiltModel) -> None:
    """The probe sees this only if a row is too long from the start."""
    for path, module in built.inventory.modules.items():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm and module.weight.requires_grad:
            raise TrainkitError(
                f"parallel.mode=ddp splits each batch, but {label(path)} has max_norm, so each process would shorten "
                "only the rows that it reads. Remove max_norm, and call weight.data.renorm_(2, 0, limit) in a "
                "callback's on_step, or use one process."
            )


def check_where_placed(built: BuiltModel, engine: Engine, source: Source) -> Checked:
    """For a test that was put off. Every process calls this."""
    return _test(ModelInPlace(**vars(built), engine=engine), source, engine.world.size)


def _test(built: BuiltModel, source: Source, processes: int) -> Checked:
    def read() -> list[Batch]:
        return [each for parts in (1, 2) for each in source.peek(min(_PROBE_ROWS, source.reading.batch_size), parts)]

    tasks = *built.optimizer_tasks.values(), built.task
    findings = [_probe(dataclasses.replace(built, task=task), read) for task in tasks]
    micro_batches, by_processes = built.config.trainer.micro_batches, f"parallel.mode=ddp with {processes} processes"
    for finding in findings:
        _refuse_any(finding, by_processes if micro_batches == 1 else f"trainer.micro_batches={micro_batches}")
    cleared = frozenset(site for each in findings for site in each.cleared)
    changing = [name for each in findings for name in each.changing]
    return Checked(Tested(cleared, any(each.draws for each in findings), changing))


def _probe(built: BuiltModel, read: Callable[[], list[Batch]]) -> Finding:
    changing = built.probe(_changing, read) if built.trains else []
    weights = dict(built.model.named_parameters(remove_duplicate=False))
    if isinstance(built, ModelInPlace) and (lost := [name for name in changing if name in weights]):
        return Finding(noticing=lost)  # their first values are gone
    return built.probe(functools.partial(compare, changing=changing), read)


def _changing(built: BuiltModel, batches: list[Batch]) -> list[str]:
    built.task.batch_info = BatchInfo(whole=batches[0][0].fields if batches else None)
    return state.changed_by_forward(built, batches)


def _refuse_any(finding: Finding, cause: str) -> None:
    if finding.noticing:
        raise buffers.refusal(f"{cause} splits each batch", finding.noticing)
    if finding.is_random:
        raise TrainkitError(
            f"{cause} splits each batch, but the model draws random numbers outside torch, in a way that keeps "
            "trainkit from testing that its rows do not affect each other. Draw them with torch, or if the model "
            "treats each row by itself, set parallel.allow_coupled=true to skip the test."
        )
    if finding.coupling:
        raise TrainkitError(
            f"{cause} splits each batch, but this model couples its rows: on a test batch, {finding.coupling}. "
            "Keep batches whole (parallel.mode=dp wraps only what is safe), or set parallel.allow_coupled=true to "
            "accept another result."
        )

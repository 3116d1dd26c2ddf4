"""`command=predict`: the model's output for each sample of data.test, in input order."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Generator, Iterator
from typing import Any

import torch

from trainkit.assemble.context import Context
from trainkit.assemble.model import build_model
from trainkit.assemble.placing import place_model
from trainkit.assemble.planning import plan_model
from trainkit.base.console import Progress
from trainkit.data.sampling.stitching import Stitcher
from trainkit.data.sources.source import Source
from trainkit.data.splits import Splits
from trainkit.data.stores.columns import Rows, count_of, objects
from trainkit.engine.engine import Engine
from trainkit.errors import TrainkitError, listing
from trainkit.outputs import protection
from trainkit.outputs.predictions import appending, is_table
from trainkit.outputs.results import Target, as_arrays
from trainkit.probes.built import BuiltModel
from trainkit.report.gauges import Gauges
from trainkit.report.summary import Summary
from trainkit.tasks.method import Method
from trainkit.tasks.placeholders import WithPlaceholders
from trainkit.trainer.run import Run

log = logging.getLogger(__name__)

Result = tuple[dict[str, Any], Rows]  # for some samples, the columns of predict.keep and the model's outputs


def run(context: Context) -> Summary:
    world = context.world
    output = protection.output_of(context)
    if not (context.weights or "model" in context.given):
        log.warning(
            "Predicting with the model as it is built. For trained weights, set checkpoint.load to a run folder."
        )
    built = build_model(context, context.given.get("model"))
    splits = _inputs(context, built)
    context.cleanup.callback(splits.close)
    source = splits.get("test")
    built = _with_placeholders(context, built, source)
    protection.checked(output, context, splits)
    stitcher = source.stitcher()
    if stitcher and is_table(output):
        raise TrainkitError(
            f"output={output} is a table, but each result is an array of its own size. Write a .h5 file."
        )
    engine = place_model(context, plan_model(context, built, source))
    gauges = Gauges(engine.devices, context.watch)
    with contextlib.ExitStack() as stack:
        append = (
            stack.enter_context(appending(output, stitcher.names if stitcher else None)) if world.rank == 0 else None
        )
        for kept, rows in stack.enter_context(contextlib.closing(_results(context, engine, source, stitcher))):
            gauges.samples += count_of(rows)
            if append:
                if clash := kept.keys() & rows.keys():
                    raise TrainkitError(
                        f"predict.keep: {listing(clash)} is the name of a result too. Keep another column."
                    )
                append(kept, rows)
    log.info(f"Wrote {output}: {gauges.samples:,} predictions.")
    return {"samples": gauges.samples, "output": str(output)} | gauges.summary(world)


def _inputs(context: Context, built: BuiltModel) -> Splits:
    fields, task = context.config.data.fields, context.config.task
    inputs = list(task.inputs.values()) if isinstance(task.inputs, dict) else task.inputs or []
    unread = [name for name in (task.target, task.sample_weight) if name not in inputs]
    if isinstance(built.task, Method) and (taken := built.task.takes(fields)):
        unread = [name for name in fields if name not in taken]
    optional = list(fields) if built.task.predicts_from_all_fields else []
    data, keep = context.config.data, context.config.predict.keep
    splits = context.splits.for_predicting(unread, optional, keep)
    setting = "data.transform" if data.transform else "data.collate" if data.collate else None
    while setting and (asked := _field_asked_for(splits.get("test"), [name for name in unread if name in fields])):
        unread.remove(asked)
        splits = context.splits.for_predicting(unread, [name for name in optional if name != asked], keep)
        try:
            splits.get("test")
        except TrainkitError as error:
            raise TrainkitError(
                f"{setting} asks for {asked}, which the model does not take. Let it do without, as in "
                f"`if {asked!r} in batch`, or give data that has it: {error}"
            ) from None
    return splits


def _field_asked_for(source: Source, unread: list[Any]) -> Any:
    """The one among `unread` that the user's function fails without, if there is one."""
    try:
        if unread:
            source.peek(min(2, source.reading.batch_size))
    except KeyError as error:
        if not error.args or error.args[0] not in unread:
            raise
        return error.args[0]
    return None


def _with_placeholders(context: Context, built: BuiltModel, source: Source) -> BuiltModel:
    """Stand in for the fields that the step may ask for and that the files of data.test lack."""
    config, encoding = context.config, context.splits.encoding
    if not source.reading.purpose.optional or not source.fields or not built.task.predict_needs_labels:
        return built
    saved = context.checkpoint.state.get("fields", {}) if context.checkpoint else {}
    missing = {}
    for name in (name for name in config.data.fields if name not in source.fields):
        width, is_float = encoding.widths.get(name, 1), name in encoding.floats
        like = saved.get(name) or {"dtype": "float32" if is_float else "int64", "shape": [width] * (width > 1)}
        missing[name] = torch.empty(like["shape"], dtype=getattr(torch, like["dtype"], torch.int64))
    return dataclasses.replace(built, task=WithPlaceholders(built.task, missing, "data.test")) if missing else built


def _results(
    context: Context, engine: Engine, source: Source, stitcher: Stitcher | None
) -> Generator[Result, None, None]:
    trained = context.checkpoint.state.get("fields", {}) if context.checkpoint else {}
    target = Target(context.config, context.splits.encoding, trained)
    for kept, outputs in _outputs(context, engine, source):
        rows = target.in_units(outputs)
        if not stitcher:
            yield kept, rows | target.labels(rows)
            continue
        stitcher.require_scores(rows)
        for row, arrays in stitcher.add(rows):
            stitched = {name: objects([each]) for name, each in arrays.items()}
            yield {name: cells[row : row + 1] for name, cells in kept.items()}, stitched


def _outputs(context: Context, engine: Engine, source: Source) -> Iterator[Result]:
    config, world, done = context.config, context.world, 0
    batches = source.batches(0, 0, world.rank, world.size, config.trainer.micro_batches)
    progress = Progress("predicting", source.samples, visible=world.rank == 0)
    predicting = Run(engine, {}, config, context.folder)
    predicting.start_at(context.checkpoint)
    with progress, engine.evaluating(predicting.step), contextlib.closing(batches):
        predicting.begin("predict")
        for batch in batches:
            outputs = engine.predict_batch(batch)
            own = [(part.kept or {}, as_arrays(each, part.rows)) for each, part in zip(outputs, batch, strict=True)]
            for kept, rows in itertools.chain.from_iterable(world.gather(own)):
                progress.advance(done := done + count_of(rows))
                yield kept, rows
        predicting.end("predict")

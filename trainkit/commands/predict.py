"""`command=predict`: the model's output for each sample of data.test, in input order."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.assemble.context import Context
from trainkit.assemble.model import build_model
from trainkit.assemble.placing import place_model
from trainkit.assemble.planning import plan_model
from trainkit.commands.outputs import appending, check_output
from trainkit.data.columns import objects
from trainkit.data.splits import Splits
from trainkit.data.stores import Rows
from trainkit.errors import TrainkitError
from trainkit.report.console import Progress
from trainkit.report.gauges import Gauges
from trainkit.report.summary import Summary

log = logging.getLogger(__name__)


def run(context: Context) -> Summary:
    config, world = context.config, context.world
    output = check_output(config)
    if not context.weights:
        log.warning(
            "Predicting with the model as it is built. For trained weights, set checkpoint.load to a run folder."
        )
    source = _inputs(context).get("test")
    engine = place_model(context, plan_model(context, build_model(context, context.given.get("model")), source))
    gauges = Gauges(engine.devices, context.watch)
    vocabulary = context.splits.encoding.vocabularies.get(str(config.task.target))
    labels = objects([*vocabulary.rows, ""]) if vocabulary else None
    shapes: dict[str, tuple[int, ...]] = {}
    with contextlib.ExitStack() as stack:
        append = stack.enter_context(appending(output)) if world.rank == 0 else None
        progress = stack.enter_context(Progress("predicting", source.samples, visible=world.rank == 0))
        stack.enter_context(engine.evaluating())
        for batch in stack.enter_context(
            contextlib.closing(source.batches(0, 0, world.rank, world.size, config.trainer.micro_batches))
        ):
            outputs = engine.predict_batch(batch)
            own = [_columns(each, part.rows, labels) for each, part in zip(outputs, batch, strict=True)]
            for rows in (rows for share in world.gather(own) for rows in share):
                _check_shapes(rows, shapes)
                gauges.samples += len(next(iter(rows.values())))
                if append:
                    append(rows)
            progress.advance(gauges.samples)
    log.info(f"Wrote {output}: {gauges.samples:,} predictions.")
    return {"samples": gauges.samples, "output": str(output)} | gauges.summary(world)


def _inputs(context: Context) -> Splits:
    """New data has no target. Nor may any of it be skipped, since rows are matched to the input by their order."""
    data, task = context.config.data, context.config.task
    inputs = list(task.inputs.values()) if isinstance(task.inputs, dict) else task.inputs or []
    if isinstance(data.test, float):
        return context.splits
    fields = {name: field for name, field in data.fields.items() if name != task.target or name in inputs}
    return Splits(
        dataclasses.replace(data, fields=fields, on_error="fail"),
        context.config.seed,
        context.splits.fitted(),
        context.given,
        context.splits.draw,
    )


def _columns(output: Any, rows: int, labels: np.ndarray | None) -> Rows:
    is_text = isinstance(output, list) and all(isinstance(each, str) for each in output)
    parts = {"": output} if isinstance(output, Tensor) or is_text else output if isinstance(output, Mapping) else None
    if parts is None:
        raise TrainkitError(
            f"The model returns a {type(output).__name__}. Set task.output to the index or key of its prediction."
        )
    columns = {}
    for name, values in parts.items():
        if isinstance(values, Tensor):
            values = (values.float() if values.dtype in (torch.bfloat16, torch.float16) else values).cpu().numpy()
        values = objects(values) if isinstance(values, list) else np.asarray(values)
        if values.shape[:1] != (rows,):
            raise TrainkitError(
                f"The model gave shape {list(values.shape)} for {rows} samples. "
                "Set task.output to a result with a row for each."
            )
        columns[name or "output"] = values
    scores = columns.get("output")
    if (
        labels is not None
        and scores is not None
        and scores.ndim == 2
        and scores.shape[1] in (len(labels), len(labels) - 1)
    ):
        columns["label"] = labels[scores.argmax(1)]
    return columns


def _check_shapes(rows: Rows, shapes: dict[str, tuple[int, ...]]) -> None:
    for name, values in rows.items():
        if shapes.setdefault(name, values.shape[1:]) != values.shape[1:]:
            raise TrainkitError(
                f"The model's {name} has shapes {shapes[name]} and {values.shape[1:]}. Pad the input to one length."
            )

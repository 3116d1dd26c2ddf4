"""Scoring patches as the whole samples that they make up, so that each voxel counts once."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from trainkit.base.world import World
from trainkit.data.sampling.stitching import Stitcher
from trainkit.data.sources.source import Batch, MicroBatch, Source
from trainkit.engine.accumulator import Accumulator
from trainkit.engine.engine import Engine
from trainkit.tasks.task import Result

Scored = tuple[MicroBatch, Result, float]  # as `Engine.eval_batch` gives them
Values = dict[tuple[str, Any], Any]  # by their part of a result, or "fields", and their name in it
_MADE = "output", "named"  # the parts that the model makes, which differ where patches overlap


def scorer(engine: Engine, source: Source) -> Callable[[Batch], Iterator[Scored]]:
    """What to call on each batch of one pass over a split."""
    stitcher = source.stitcher()
    return _Stitching(engine, stitcher).eval_batch if stitcher else engine.eval_batch


class _Stitching:
    """All processes put each whole together, as `predict` does, and they take turns to score one."""

    def __init__(self, engine: Engine, stitcher: Stitcher) -> None:
        self._engine, self._stitcher = engine, stitcher
        self._means, self._wholes = Accumulator(), 0

    def eval_batch(self, batch: Batch) -> Iterator[Scored]:
        own = []
        for micro_batch, result, count in self._engine.eval_batch(batch):
            values = _values(micro_batch.fields, result)
            if any(self._is_patches(each, micro_batch.rows) for (part, _), each in values.items() if part in _MADE):
                loss = {"loss": result.loss} if result.has_loss else {}
                scalars = {name: float(each) for name, each in {**loss, **result.scalars}.items()}
                own.append(({key: _on_host(each) for key, each in values.items()}, scalars, micro_batch.rows, count))
            else:  # such as one class for each patch
                yield micro_batch, result, count
        for share in self._engine.world.gather(own):
            for values, scalars, rows, count in share:
                yield from self._add(values, scalars, rows, count)

    def _is_patches(self, value: Any, rows: int) -> bool:
        return isinstance(value, Tensor) and self._stitcher.fits(value.shape) and len(value) == rows

    def _add(self, values: Values, scalars: dict[str, float], rows: int, count: float) -> Iterator[Scored]:
        world, keys = self._engine.world, {repr(key): key for key in values if self._is_patches(values[key], rows)}
        exact = [name for name, key in keys.items() if key[0] not in _MADE or not values[key].is_floating_point()]
        factor = 1 if self._engine.task.weighting.is_sum else count
        for row in range(rows):
            self._means.add_scaled(scalars if count else {}, factor / rows, count / rows)
            patch = {name: values[key][row : row + 1].numpy() for name, key in keys.items()}
            for _, arrays in self._stitcher.add(patch, exact):
                if self._wholes % world.size == world.rank:
                    whole = {key: _row_of(each, row, rows) for key, each in values.items()}
                    whole |= {keys[name]: torch.from_numpy(each)[None] for name, each in arrays.items()}
                    yield self._scored(whole, math.prod(next(iter(arrays.values())).shape[-len(self._stitcher.size) :]))
                self._means, self._wholes = Accumulator(), self._wholes + 1

    def _scored(self, whole: Values, voxels: int) -> Scored:
        """What only a forward pass gives, such as the loss of `task.step`, is the mean over the whole's patches."""
        task, means = self._engine.task, self._means.read(World())
        micro_batch = MicroBatch(_part(whole, "fields"), 1)
        output, target = whole["output", None], whole["target", None]
        loss = self._engine.forward(lambda fields: task.loss_of(output, fields), micro_batch, training=False)
        count = task.weighting.of(micro_batch)
        if not task.weighting.is_sum and not task.weighting.count:
            count = voxels
        mean = means.pop("loss", None)
        has_loss = loss is not None or mean is not None
        loss = torch.tensor(mean or 0.0) if loss is None else loss
        return micro_batch, Result(loss, output, target, _part(whole, "named"), means, has_loss), count


def _values(fields: Any, result: Result) -> Values:
    items = fields.items() if isinstance(fields, Mapping) else enumerate(fields)
    values: Values = {("output", None): result.output, ("target", None): result.target}
    values |= {("named", name): each for name, each in result.named.items() if isinstance(each, Tensor)}
    return values | {("fields", name): each for name, each in items}


def _part(values: Values, part: str) -> dict[Any, Any]:
    return {name: each for (own, name), each in values.items() if own == part}


def _on_host(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to("cpu", torch.float32 if value.dtype in (torch.float16, torch.bfloat16) else value.dtype)


def _row_of(value: Any, row: int, rows: int) -> Any:
    has_rows = isinstance(value, list) or (isinstance(value, Tensor) and value.dim())
    return value[row : row + 1] if has_rows and len(value) == rows else value

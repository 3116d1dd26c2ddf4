"""From a model's output to what `predict` writes: arrays by name, in the target's units and with its labels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.config.data_schema import FieldConfig
from trainkit.config.schema import Config
from trainkit.data.encoding import Encoding
from trainkit.data.stores.columns import Rows, objects
from trainkit.data.stores.scaling import Scale
from trainkit.errors import TrainkitError


def as_arrays(output: Any, rows: int) -> Rows:
    """Each result with a row for each sample. Rows of unequal length make an array of objects."""
    is_one = isinstance(output, Tensor) or (isinstance(output, list) and _is_a_row_each(output, rows))
    parts = {"": output} if is_one else output if isinstance(output, Mapping) else None
    if parts is None:
        raise TrainkitError(
            f"The model returns a {type(output).__name__}. Set task.output to the index or key of its prediction."
        )
    arrays = {name or "output": _as_array(values) for name, values in parts.items()}
    for values in arrays.values():
        if values.shape[:1] != (rows,):
            raise TrainkitError(
                f"The model gave shape {list(values.shape)} for {rows} samples. "
                "Set task.output to a result with a row for each."
            )
    return arrays


def _is_a_row_each(items: list[Any], rows: int) -> bool:
    """Texts, or lists of ids. A list of tensors may as well be several outputs."""
    return all(isinstance(each, str) for each in items) or (len(items) == rows and all(type(e) is list for e in items))


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype in (torch.bfloat16, torch.float16) else values).cpu().numpy()
    if not isinstance(values, list) or not values:
        return np.asarray(values)
    if all(isinstance(each, str) for each in values):
        return objects(values)
    arrays = [_as_array(each) for each in values]
    dtype = np.result_type(*(each for each in arrays if each.size), bool)  # an empty list has none of its own
    arrays = [each.astype(dtype) for each in arrays]
    return np.stack(arrays) if len({each.shape for each in arrays}) == 1 else objects(arrays)


class Target:
    """Undoes what reading did to the target. `trained` describes the fields as the checkpoint's run had them."""

    def __init__(self, config: Config, encoding: Encoding, trained: Mapping[str, Any]) -> None:
        named = config.task.target if config.task.target is not None else next(iter(encoding.binary), None)
        self._name = name = "" if config.predict.method else str(named)
        field = config.data.fields.get(name, FieldConfig(standardize=True))
        self._vocabulary, self._binary = encoding.vocabularies.get(name), encoding.binary.get(name)
        is_scaled = bool(field.standardize) and encoding.rules.restores_units
        statistics = encoding.statistics.get(name) if is_scaled else None
        self._scale = Scale.from_json(statistics) if statistics else None
        self._steps = len(range(*field.steps or [config.data.window.length or 1]))
        self._width = encoding.widths.get(name) if trained.get(name, {}).get("kind", "number") == "number" else None
        self._to_keep = f"To get the model's own numbers, add data.fields.{name}.standardize=false to this command."
        inputs = config.task.inputs or []
        if name in (inputs.values() if isinstance(inputs, dict) else inputs):  # it must stay standardized
            self._to_keep = "To get the model's own numbers, set predict.method=forward."
        if field.standardize == "sample":
            raise TrainkitError(
                f"data.fields.{name}.standardize=sample scales the target by its own values, so a prediction cannot "
                f"be put back in its units. {self._to_keep}"
            )

    def in_units(self, rows: Rows) -> Rows:
        if not self._scale:
            return rows
        if not (names := rows.keys() & {"output", self._name}):
            raise TrainkitError(
                f"The target {self._name} is standardized, but it is not known which of the model's results predicts "
                f"it. Set task.output to that one. {self._to_keep}"
            )
        return rows | {name: self._unscaled(rows[name], self._scale) for name in names}

    def _unscaled(self, values: np.ndarray, scale: Scale) -> np.ndarray:
        size = math.prod(values.shape[1:])
        if values.dtype.kind != "f" or size != (self._width or size) or size % (self._steps * scale.blocks):
            raise TrainkitError(
                f"The model gives {values.dtype}{list(values.shape[1:])} for a sample, which is not the shape of its "
                f"standardized target {self._name}, so it cannot be put back in that one's units. {self._to_keep}"
            )
        blocks = values.reshape(len(values) * self._steps, scale.blocks, -1)
        rounds_spread = (np.abs(scale.mean) > 1e4 * scale.std).any()  # as float32 would, for a time stamp
        return (
            (blocks * scale.std + scale.mean)
            .reshape(values.shape)
            .astype(np.float64 if rounds_spread else values.dtype)
        )

    def labels(self, rows: Rows) -> Rows:
        """The most likely label of each sample, if the target has labels and the output is their scores."""
        scores = rows.get("output")
        if not self._vocabulary or scores is None or scores.dtype.kind != "f":
            return {}
        words = self._vocabulary.words
        if self._binary and len(words) == 2 and scores.size == len(scores):
            best = scores.reshape(-1) > (0.5 if self._binary == "probabilities" else 0)
        elif scores.ndim == 2 and scores.shape[1] - len(words) in (0, 1):
            best = scores.argmax(1)
        else:
            return {}
        return {"label": objects([words[each].as_py() if each < len(words) else "" for each in map(int, best)])}

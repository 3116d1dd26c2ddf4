"""Padding samples of unequal shape into one tensor."""

import numpy as np
import torch

from trainkit.data.encoding import Encoding
from trainkit.data.stores.fields import Field
from trainkit.errors import TrainkitError


def padded(field: Field, arrays: np.ndarray, least: np.ndarray | int, encoding: Encoding) -> dict[str, torch.Tensor]:
    """Pad each axis to the field's `shape`, or where that is -1 or unset, to the largest of the arrays and `least`."""
    shapes = field.shapes_of(arrays)
    largest = np.maximum(shapes.max(0), least)
    if field.kind == "ragged":
        width = field.config.shape[0] if field.config.shape else largest[0]
        filler = encoding.coders[field.name].padding if field.is_category else 0
        values = np.full((len(arrays), width), filler, field.dtype)
        values[np.arange(width) < shapes] = np.concatenate(arrays)
    else:
        values = np.zeros((len(arrays), *_padded_shape(field, largest)), field.dtype)
        for row, array in zip(values, arrays, strict=True):
            row[tuple(map(slice, array.shape))] = array
    lengths = shapes[:, 0] if len(largest) == 1 else shapes
    return {field.name: torch.from_numpy(values), f"{field.name}_lengths": torch.from_numpy(lengths)}


def _padded_shape(field: Field, largest: np.ndarray) -> np.ndarray:
    wanted = np.array(field.config.shape or [-1] * len(largest))
    if len(wanted) != len(largest) or ((wanted < largest) & (wanted >= 0)).any():
        raise TrainkitError(
            f"data.fields.{field.name}.shape is {field.config.shape}, but its samples reach {largest.tolist()}. "
            "Raise it, or remove it to pad each batch to its own largest."
        )
    return np.maximum(largest, wanted)

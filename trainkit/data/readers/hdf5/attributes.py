"""HDF5's text and attributes as plain values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainkit.data.stores.columns import objects

Attributes = Mapping[str, Any]


def decoded(array: np.ndarray) -> np.ndarray:
    words = [each.decode("utf-8", "backslashreplace") if isinstance(each, bytes) else str(each) for each in array.flat]
    return objects(words).reshape(array.shape)


def text_of(attributes: Attributes, name: str) -> str:
    values = np.ravel(attributes.get(name, ""))
    return "".join(each for each in decoded(values) if not each.startswith("Empty(")).strip()


def numbers_of(attributes: Attributes, *names: str) -> list[Any]:
    found = (np.ravel(attributes[name]) for name in names if name in attributes)
    return [value for each in found if each.dtype.kind in "iuf" for value in each]

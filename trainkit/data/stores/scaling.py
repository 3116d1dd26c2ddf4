"""The arithmetic of `standardize`, all in float64. NaN marks a cell that the statistics leave out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Scale(NamedTuple):
    """A mean and a deviation. They broadcast against values of the shape [rows, blocks, cells of a block]."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def from_json(cls, statistics: Mapping[str, Any]) -> "Scale":
        return cls(np.reshape(statistics["mean"], (-1, 1)), np.reshape(statistics["std"], (-1, 1)))

    @classmethod
    def of(cls, values: np.ndarray, axes: tuple[int, ...]) -> "Scale":
        moments = Moments(axes)
        moments.add(values)
        return moments.scale()

    def to_json(self) -> dict[str, list[float]]:
        return {"mean": self.mean.ravel().tolist(), "std": self.std.ravel().tolist()}

    @property
    def blocks(self) -> int:
        return self.mean.shape[-2]

    def apply(self, values: np.ndarray, fill: float | str | None) -> np.ndarray:
        """Standardize in place. Cells that are still NaN get `fill`, which is in the file's units."""
        if fill is not None:
            np.copyto(values, self.mean if fill == "mean" else fill, where=np.isnan(values))
        values -= self.mean
        values /= self.std
        return values


class Moments:
    """Mean and deviation over some axes of several arrays. Sums are taken around a value, so offsets cost no digits."""

    def __init__(self, axes: tuple[int, ...] = (0, 2)) -> None:
        self._axes, self._origin = axes, np.full((1, 1), np.nan)
        self._count = self._mean = self._squares = np.zeros((1, 1))

    def add(self, values: np.ndarray) -> None:
        if not values.size:
            return
        axes, is_known = self._axes, np.isfinite(values)
        if np.isnan(self._origin).any():
            largest = values.max(axes, keepdims=True, where=is_known, initial=-np.inf)
            self._origin = np.where(np.isnan(self._origin) & np.isfinite(largest), largest, self._origin)
        shifted = np.subtract(values, self._origin, np.zeros(values.shape), where=is_known)
        count = is_known.sum(axes, keepdims=True)
        mean = shifted.sum(axes, keepdims=True) / np.maximum(count, 1)
        np.subtract(shifted, mean, shifted, where=is_known)
        total, step = np.maximum(self._count + count, 1), mean - self._mean
        between = step**2 * self._count * count / total
        self._squares = self._squares + np.square(shifted, shifted).sum(axes, keepdims=True) + between
        self._mean, self._count = self._mean + step * count / total, self._count + count

    def scale(self) -> Scale:
        deviation = np.sqrt(self._squares / np.maximum(self._count, 1))
        return Scale(np.nan_to_num(self._origin) + self._mean, np.where(deviation > 0, deviation, 1))

"""`data.patch`: each sample is a box, cut at one place from the last axes of several fields."""

import abc
import copy
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from trainkit.config.data_schema import PatchConfig
from trainkit.data.sampling.stitching import Stitcher
from trainkit.data.sampling.wholes import Wholes, fetch_box, read_into
from trainkit.data.stores.columns import GOOD, BadData, Box, Handles, Part, Rows, within
from trainkit.data.stores.fields import reshaped
from trainkit.data.stores.parts import PartStore
from trainkit.data.stores.store import Store
from trainkit.errors import TrainkitError, listing, suggest

Shape = tuple[int, ...]


class PatchStore(Store):
    def __init__(self, base: PartStore, wholes: np.ndarray, config: PatchConfig) -> None:
        """`wholes` are the samples of `base` that patches are cut from."""
        self.base, self.wholes, self.size = base, wholes, tuple(config.size or ())
        self.encoding, self.skipped, self.fields = base.encoding, base.skipped, dict(base.fields)
        axes, self.lookahead = len(self.size), base.lookahead
        self._about = Wholes(base, axes)
        fit = [name for name, field in base.fields.items() if field.kind == "varying" and len(field.shape) >= axes]
        self._cut = config.fields or fit
        if misfit := next((name for name in self._cut or ["each field"] if name not in fit), None):
            raise TrainkitError(
                f"data.patch: {misfit} is missing, or has fewer than the {axes} axes of data.patch.size. "
                f"{suggest(misfit, fit, 'fields with enough')} If each file is one sample, set data.layout=files."
            )
        for name in self._cut:
            field = base.fields[name]
            shape = reshaped((*field.shape[:-axes], *self.size), name, field.config, "data.patch")
            self.fields[name] = replace(field, kind="number", shape=shape)

    @abc.abstractmethod
    def whole_of(self, samples: np.ndarray) -> np.ndarray:
        """For each patch, the place among `wholes` of the sample that it is cut from."""

    @abc.abstractmethod
    def _corner(self, sample: int, shape: Shape) -> Shape: ...

    def box(self, sample: int, shape: Shape) -> Box:
        """Where a patch lies in its whole. It is smaller than `size` if the whole is."""
        corner = self._corner(sample, shape)
        return tuple(slice(at, min(at + side, end)) for at, side, end in zip(corner, self.size, shape, strict=True))

    def files(self) -> Iterator[str]:
        return self.base.files()

    def groups(self, samples: np.ndarray, setting: str) -> np.ndarray:
        return self.base.groups(self.wholes, setting)[self.whole_of(samples)]

    def kept(self, samples: np.ndarray) -> Iterator[dict[str, Any]]:
        return self.base.kept(self.wholes[self.whole_of(samples)])

    def read(self, samples: np.ndarray, names: Collection[str] | None = None, threads: int = 1) -> Rows:
        wholes, names = self.wholes[self.whole_of(samples)], self.fields if names is None else names
        patches = {name: self.fields[name].empty(len(samples)) for name in names if name in self._cut}
        out = self.base.read(wholes, [name for name in names if name not in patches]) | patches
        for index, sample in enumerate(samples.tolist()):
            ((part, rows),) = self.base.runs(wholes[index : index + 1])
            try:
                if part:
                    self._read_patch(part, int(rows[0]), sample, {name: each[index] for name, each in patches.items()})
            except BadData as bad:
                self.skipped.add(bad)
                out[GOOD][index] = False
        return {name: out[name] for name in (*names, GOOD) if name in out}

    def fetch(self, samples: np.ndarray, names: Collection[str] | None = None) -> int:
        wholes = self.wholes[self.whole_of(samples)]
        fetched = self.base.fetch(wholes, self.fields.keys() - set(self._cut))
        for index, sample in enumerate(samples.tolist()):
            ((part, rows),) = self.base.runs(wholes[index : index + 1])
            if part:
                with Handles() as handles:
                    columns = [column for name in self._cut for column in part.columns[name]]
                    fetched += fetch_box(columns, handles, int(rows[0]), self.box(sample, self.shape_of(part)))
        return fetched

    def _read_patch(self, part: Part, row: int, sample: int, out: Rows) -> None:
        box = self.box(sample, self.shape_of(part))
        extent = tuple(each.stop - each.start for each in box)
        whole = int(self.wholes[self.whole_of(np.array(sample))])
        for name, target in out.items():
            field, target = self.fields[name], target.reshape(1, -1, *self.size)
            values = target if extent == self.size else np.empty((1, target.shape[1], *extent), field.dtype)
            scale = self._about.scale(whole, name) if field.config.standardize == "sample" else None
            read_into(self.base, part, row, name, box, values, scale)
            if values is not target:
                target[:] = 0
                within(target, map(slice, extent))[:] = values

    def shape_of(self, part: Part) -> Shape:
        """The lengths of the axes that are cut, which all fields must share."""
        axes, shapes = len(self.size), {name: part.columns[name][0].shape for name in self._cut}
        if len(found := {each.shape[-axes:] for name in self._cut for each in part.columns[name]}) > 1:
            reason = "the fields of a patch differ in shape: " + listing(f"{n} has {s}" for n, s in shapes.items())
            raise BadData(part.file, reason, f"Make their last {axes} axes agree, with any channels first")
        for name, shape in shapes.items():
            if math.prod(shape[:-axes]) * len(part.columns[name]) != math.prod(self.base.fields[name].shape[:-axes]):
                raise BadData(part.file, f"{name} has shape {shape}, with other channels than the other files")
        shape = found.pop()
        if any(side > length for side, length in zip(self.size, shape, strict=True)):
            self.fields[self._cut[0]].warn_once(
                "small",
                f"data.patch.size={list(self.size)} is larger than {part.file}, which has {list(shape)}. Its patches "
                "are padded with zeros, as are those of any other small sample. A smaller patch avoids that.",
            )
        return shape


class RandomPatches(PatchStore):
    """For training. A patch's place depends only on the seed, the epoch and its number."""

    def __init__(self, base: PartStore, wholes: np.ndarray, config: PatchConfig, seed: int) -> None:
        super().__init__(base, wholes, config)
        self._config, self._seed, self.epoch = config, seed, 0
        self.samples = len(wholes) * config.per_sample
        if config.foreground and (mask := config.foreground.field) not in self._cut:
            raise TrainkitError(
                f"data.patch.foreground.field is {mask}, which no patch is cut from. "
                f"{suggest(mask, self._cut, 'fields of a patch')}"
            )

    def in_epoch(self, epoch: int) -> "RandomPatches":
        store = copy.copy(self)
        store.epoch = epoch
        return store

    def whole_of(self, samples: np.ndarray) -> np.ndarray:
        return samples // self._config.per_sample

    def _corner(self, sample: int, shape: Shape) -> Shape:
        room = np.maximum(0, np.subtract(shape, self.size))
        generator, foreground = np.random.default_rng([self._seed, self.epoch, sample, 2]), self._config.foreground
        corner = generator.integers(room + 1)
        if foreground and generator.random() < foreground.share:
            places = self._about.foreground(int(self.wholes[sample // self._config.per_sample]), foreground.field)
            if len(places):  # one of them comes to lie in the patch's middle half, or else near the sample's edge
                margin = np.array(self.size) // 4
                inside = generator.integers(margin, self.size - margin)
                corner = np.clip(np.unravel_index(generator.choice(places), shape) - inside, 0, room)
        return tuple(corner.tolist())


class GridPatches(PatchStore):
    """Patches that cover each whole. Along each axis, the last is moved back to end at the edge."""

    def __init__(self, base: PartStore, wholes: np.ndarray, config: PatchConfig, is_stitched: bool) -> None:
        """Patches that are to be stitched overlap by half."""
        super().__init__(base, wholes, config)
        self._is_stitched = is_stitched
        self._strides = [max(1, side // 2) if is_stitched else side for side in self.size]
        self.whole_shapes = [
            shape for part, rows in base.runs(wholes) for shape in [self._shape_if_good(part)] * len(rows)
        ]
        if is_stitched and self.skipped.allowed:  # a sample with a bad patch cannot be put together
            pairs = zip(wholes.tolist(), self.whole_shapes, strict=True)
            self.whole_shapes = [shape if shape and self._is_sound(whole) else () for whole, shape in pairs]
        self.firsts = np.cumsum([0, *(math.prod(self._counts(shape)) if shape else 0 for shape in self.whole_shapes)])
        self.samples = int(self.firsts[-1])

    def stitcher(self) -> Stitcher | None:
        return Stitcher(self) if self._is_stitched else None

    def _is_sound(self, whole: int) -> bool:
        try:
            for name in self._cut:
                self._about.require_sound(whole, name)
        except BadData as bad:
            self.skipped.add(bad)
            return False
        return bool(self.base.read(np.array([whole]), self.fields.keys() - set(self._cut))[GOOD][0])

    def _shape_if_good(self, part: Part | None) -> Shape:
        try:
            return self.shape_of(part) if part else ()
        except BadData as bad:
            self.skipped.add(bad)
            return ()

    def _counts(self, shape: Shape) -> list[int]:
        axes = zip(shape, self.size, self._strides, strict=True)
        return [max(0, math.ceil((length - side) / stride)) + 1 for length, side, stride in axes]

    def whole_of(self, samples: np.ndarray) -> np.ndarray:
        return self.firsts.searchsorted(samples, "right") - 1

    def _corner(self, sample: int, shape: Shape) -> Shape:
        steps = np.unravel_index(sample - self.firsts[self.whole_of(np.array(sample))], self._counts(shape))
        room = np.maximum(0, np.subtract(shape, self.size))
        return tuple(np.minimum(np.multiply(steps, self._strides), room).tolist())

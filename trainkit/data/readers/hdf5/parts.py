"""HDF5 files as columns. They are opened read-only, and nothing in them is unpickled."""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from trainkit.config.data_schema import DataConfig, FieldConfig
from trainkit.config.kinds import Key
from trainkit.data.encoding import Encoding
from trainkit.data.files import Stamp, first_bytes, unchanged
from trainkit.data.readers import foreign
from trainkit.data.readers.hdf5 import agreement, anndata, direct, netcdf, ranges, remote, times
from trainkit.data.readers.hdf5.attributes import decoded
from trainkit.data.readers.hdf5.checks import check_filters, keys_present, refuse_pandas, virtual_sources
from trainkit.data.storage import storage_of
from trainkit.data.stores.columns import (
    KEPT,
    BadData,
    Box,
    Column,
    Handles,
    Kind,
    Part,
    Period,
    is_internal,
    key_of,
    objects,
    or_all,
)
from trainkit.errors import TrainkitError, listing, one_line, size, suggest

LARGEST_SAMPLE = 4 << 30  # bytes
_MOST_AXES = 32  # HDF5's own limit
# What `convert` adds to a file.
SOURCE_KEYS = "trainkit_keys"  # an attribute: the columns that each field was made of
RENAMED = "trainkit_renamed"  # an attribute: the dataset of each field whose own name HDF5 cannot hold
FACTS = "trainkit_facts"  # an attribute: the units and coordinates of those columns
VOCABULARIES = "trainkit_vocabularies"  # a group


def _source(path: str) -> str | remote.Watched:
    try:
        source = storage_of(path).for_library(path)
    except FileNotFoundError:
        raise BadData(path, "the file was removed during the run", "Restore it") from None
    return source if isinstance(source, str) else remote.Watched(source, path)


def _open_file(source: str | remote.Watched, path: str, locking: bool) -> h5py.File:
    try:
        return h5py.File(source, "r", locking=None if locking else False)
    except OSError as error:
        if "already open for write" in str(error):
            raise TrainkitError(
                f"{path} is marked as open for writing, as a live SWMR writer keeps it, so its rows may still change. "
                f"Wait for the writer to close it. If the writer has crashed, run h5clear -s {path}."
            ) from None
        if "to lock" in str(error):
            raise TrainkitError(
                f"{path} is locked by a writer, or its file system has no locks ({one_line(error)}). "
                "Close the writer, or set data.locking=false."
            ) from None
        foreign.refuse_file(path, first_bytes(path))
        state = "is truncated" if "truncated" in str(error) else "cannot be read as HDF5"
        raise BadData(path, f"the file {state} ({one_line(error)})", "Replace it") from None


def open_part(path: str, fields: Mapping[str, FieldConfig], data: DataConfig, encoding: Encoding) -> Part:
    stamp = Stamp.of(path)
    with (
        unchanged([stamp]),
        _open_file(source := _source(path), path, data.locking) as file,
        remote.refusing_links(file, source, path),
    ):
        try:
            opened = _Opened(file, path, data, encoding)
            found = {name: opened.columns(name, each) for name, each in or_all(fields, opened.default_fields).items()}
        except (OSError, KeyError, RuntimeError) as error:
            raise BadData(path, f"the file is damaged ({one_line(error)})", "Replace it") from None
    lengths = {key: rows for group in found.values() for key, rows, _ in group if rows is not None}
    if len(set(lengths.values())) > 1:
        counts = listing(f"{key} has {rows}" for key, rows in lengths.items())
        raise BadData(
            path, f"the fields differ in length: {counts}", "If each file is one sample, set data.layout=files"
        )
    columns = {name: [column for *_, column in group] for name, group in found.items()}
    stamps = stamp, *map(Stamp.of, sorted(opened.other_files - {path}))
    return Part(path, next(iter(lengths.values()), 1), columns, stamps=stamps, period=opened.period)


class _Opened:
    def __init__(self, file: h5py.File, path: str, data: DataConfig, encoding: Encoding) -> None:
        self._file, self._path, self._data, self._encoding = file, path, data, encoding
        self._is_netcdf = netcdf.is_netcdf(file)
        self.period: Period | None = None
        self._whole = data.layout == "files"  # otherwise the first axis counts samples
        self._converted: dict[str, list[Key]] = json.loads(file.attrs[SOURCE_KEYS]) if SOURCE_KEYS in file.attrs else {}
        self._renamed: dict[str, str] = json.loads(file.attrs[RENAMED]) if RENAMED in file.attrs else {}
        self.other_files: set[str] = set()  # behind links and virtual datasets

    def default_fields(self) -> list[str]:
        if not (names := [name for name in self._file if isinstance(self._file.get(name), h5py.Dataset)]):
            refuse_pandas(self._file, self._path)
            keys = listing(keys_present(self._file))
            raise TrainkitError(f"{self._path}: name what to read in data.fields. The keys are: {keys}.")
        if self._is_netcdf and self._encoding.rules.decodes:
            names = [name for name in names if not netcdf.is_bare_dimension(self._file[name])]
        fields = {dataset: name for name, dataset in self._renamed.items()}
        return [fields.get(name, name) for name in names]

    def columns(self, name: str, config: FieldConfig) -> list[tuple[str, int | None, Column]]:
        """A field's columns, each with its key and its length, which is None for one value that all rows share."""
        keys = config.keys(name)
        for stored in self._converted if is_internal(name) else [name]:
            if self._converted.get(stored) == keys:
                return [(stored, *self._converted_column(name, stored, config))]
        slots = [name] if len(keys) == 1 else [f"{name}[{index}]" for index in range(len(keys))]
        return [(str(key), *self._column(name, str(key), config, slot)) for key, slot in zip(keys, slots, strict=True)]

    def _converted_column(self, field: str, stored: str, config: FieldConfig) -> tuple[int | None, Column]:
        for slot, facts in json.loads(self._file.attrs.get(FACTS, "{}")).items():
            if field in (slot, slot.rpartition("[")[0]) and self._encoding.rules.refuses:
                agreement.require_same(facts, slot, field, config, f"{stored} in {self._path}", self._encoding)
        rows, column = self._column(field, stored, replace(config, unpack=False), field)
        return rows, replace(column, stacked=True)

    def _column(self, field: str, key: str, config: FieldConfig, slot: str) -> tuple[int | None, Column]:
        """`slot` is the column's name among the encoding's facts."""
        key = self._renamed.get(key, key)
        node, members = _walk(self._file, self._path, field, key)
        if not isinstance(node, h5py.HLObject):
            return _constant(node, self._whole)
        attributes = node.attrs if h5py.h5a.get_num_attrs(node.id) else {}  # each look-up costs, in each file
        decodes = self._encoding.rules.decodes or field.startswith(KEPT)
        rows, column = self._stored(node, members, attributes, key, config, decodes)
        units, is_plain = times.units_of(attributes) if attributes else "", isinstance(node, h5py.Dataset)
        if column.kind != "text" and is_plain and not column.labels:
            if config.unpack or (decodes and config.unpack is None):
                column = self._unpacked(column, attributes, config)
                if decodes and (clock := times.clock_of(units)) and column.kind == "number":
                    column, units = self._on_one_clock(column, clock, units, slot)
            elif column.kind == "number":
                column = netcdf.as_stored(column, attributes, config.fill is not None)
        if self._encoding.rules.refuses and not is_internal(field):
            facts = {agreement.UNITS: units} if units else {}
            if not column.labels and column.kind != "text":
                facts |= agreement.layout_of(node, not self._whole, self._free_axes(field, config))
            agreement.require_same(facts, slot, field, config, f"{key} in {self._path}", self._encoding)
        if is_plain and attributes and not self._whole and not self.period:
            self.period = times.period_of(node)
        return rows, column

    def _stored(
        self, node: h5py.HLObject, members: list[str], attributes: Any, key: str, config: FieldConfig, decodes: bool
    ) -> tuple[int | None, Column]:
        is_group = isinstance(node, h5py.Group)
        if is_group and anndata.is_csr(node) and not self._whole:
            home = self._home(node)
            return anndata.csr_column(node, home, functools.partial(_dataset, home, self._data.locking))
        if is_group and anndata.is_nullable(node):
            (rows, values), (_, mask) = (self._dataset(node[name], [], key) for name in ("values", "mask"))
            return rows, anndata.with_mask(values, mask)
        if decodes and self._is_netcdf and netcdf.is_bare_dimension(node):
            raise TrainkitError(f"{self._path}: {key} is a dimension without values. Name a variable instead.")
        rows, column = self._dataset(self._codes(node, key) if is_group else node, members, key)
        words = self._file.get(f"{VOCABULARIES}/{key}") if self._converted else None
        if config.is_category or words is not None:
            column = replace(column, labels=anndata.labels(node, attributes, words), is_category=words is not None)
        elif decodes and (categories := anndata.categories(node, attributes)) is not None:
            column = anndata.with_categories(column, categories[()])
        if decodes and self._is_netcdf and not is_group and node.dtype == "S1" and column.shape:
            read = functools.partial(
                _read_letters, functools.partial(_dataset, self._home(node), self._data.locking, node.name), self._whole
            )
            column = Column(read, column.dtype, column.shape[:-1], "text", fetch=column.fetch)
        return rows, column

    def _unpacked(self, column: Column, attributes: Any, config: FieldConfig) -> Column:
        if column.kind != "number" or not (attributes or self._is_netcdf or config.unpack):
            return column
        attributes = netcdf.as_meant(attributes, column.dtype) if self._encoding.rules.decodes else attributes
        return netcdf.unpacked(column, attributes, self._is_netcdf or bool(config.unpack), bool(config.unpack))

    def _on_one_clock(self, column: Column, clock: times.Clock, units: str, slot: str) -> tuple[Column, str]:
        """Times as the first training file counts them, and those units. Kept ones become dates instead."""
        column = times.with_missing_times(column)
        if slot.startswith(KEPT) and clock.calendar:
            return replace(column, as_arrow=clock.dates), units
        wanted = self._encoding.facts.setdefault(slot, {}).get(agreement.UNITS)
        if wanted is None:
            self._encoding.facts[slot][agreement.UNITS] = wanted = units
            self._encoding.witnesses[slot, agreement.UNITS] = self._path
        other = times.clock_of(wanted)
        if not other or other.calendar != clock.calendar:
            return column, units
        return column if other == clock else clock.converted(column, other), wanted

    def _free_axes(self, field: str, config: FieldConfig) -> int:
        """How many of a sample's last axes may have another extent in each file."""
        patch = self._data.patch
        if patch.size and (field in patch.fields or not patch.fields):
            return len(patch.size)
        return _MOST_AXES if config.pad else 0

    def _codes(self, group: h5py.Group, key: str) -> h5py.Dataset:
        if "codes" in group and "categories" in group:
            return group["codes"]
        refuse_pandas(self._file, self._path)
        encoding = group.attrs.get("encoding-type")
        fix = {
            "csc_matrix": "Its rows cannot be read one by one, so save it again after .tocsr()",
            "csr_matrix": "Read it with data.layout=rows",
        }.get(encoding, f"Name one of its members ({listing(group)}), or store it densely")
        what = f"a {encoding} group" if encoding else "a group"
        raise TrainkitError(f"{self._path}: {key} is {what}, not a dataset. {fix}.")

    def _home(self, node: h5py.HLObject) -> str:
        home = self._path if node.id.fileno == self._file.id.fileno else node.file.filename
        self.other_files.add(home)
        return home

    def _dataset(self, node: h5py.Dataset, members: list[str], key: str) -> tuple[int | None, Column]:
        self.other_files.update(virtual_sources(node, self._path, key, self._data.locking))
        path, locking, dtype, shape = self._path, self._data.locking, node.dtype, node.shape
        if shape is None:
            raise BadData(path, f"{key} is empty")
        for member in members:
            dtype, shape = dtype.base[member], shape + dtype.shape
        dtype, shape = dtype.base, shape + dtype.shape
        if dtype.names:
            names = listing(f"{key}/{name}" for name in dtype.names)
            raise TrainkitError(f"{path}: {key} is compound. Name one of its fields: {names}.")
        single = self._whole or not node.shape
        row_shape = shape if single else shape[1:]
        if math.prod(row_shape) * dtype.itemsize > LARGEST_SAMPLE and not self._data.patch.size:
            limit = f"past the limit of {size(LARGEST_SAMPLE)} (4 GiB)"
            raise BadData(path, f"one sample of {key} has shape {row_shape}, {limit}", "Use data.patch")
        kind, element = _kind(dtype, row_shape, path, key)
        check_filters(node, path, key)
        if not node.shape and not self._whole:
            return _constant(functools.reduce(np.ndarray.__getitem__, members, np.asarray(node[()])), False, row_shape)

        home = self._home(node)
        dataset = functools.partial(_dataset, home, locking, node.name)
        index = ranges.ChunkIndex.of(node, dataset)
        column = Column(
            functools.partial(_read, dataset, tuple(members), single),
            element,
            () if kind == "ragged" else row_shape,
            kind,
            chunk_rows=node.chunks[0] if not single and node.chunks else 1,
            read_box=functools.partial(_read_box, dataset, single) if shape == node.shape and not members else None,
            fetch=ranges.fetcher(node, index, home, single),
        )
        return 1 if single else shape[0], direct.where_possible(column, node, index, dataset, home, single)


def _walk(file: h5py.File, path: str, field: str, key: str) -> tuple[Any, list[str]]:
    """Follow a key through groups, then compound fields. `@name`, or a last step that is neither, is an attribute."""
    if (node := file.get(key)) is not None:
        return node, []
    route, _, attribute = key.partition("@")
    steps = [step for step in route.split("/") if step]
    node = file
    members: list[str] = []
    for index, step in enumerate(steps):
        if isinstance(node, h5py.Group) and (link := node.get(step, getlink=True)) is not None:
            if node.get(step) is None:
                target = f"{getattr(link, 'filename', '')} {getattr(link, 'path', '')}".strip()
                raise BadData(path, f"{key} is a link to {target}, which is missing", "Restore its target")
            node = node[step]
        elif isinstance(node, h5py.Dataset) and step in (_member_type(node, members).names or ()):
            members.append(step)
        else:
            attribute = step if index == len(steps) - 1 and not attribute else "\0"
            break
    if not attribute:
        return node, members
    if attribute == "\0" or attribute not in node.attrs:
        refuse_pandas(file, path)
        hint = suggest(key, keys_present(file), "keys present").rstrip(".")
        raise BadData(path, f"there is no key {key}. {hint}", f"Correct {key_of(field)}")
    return node.attrs[attribute], []


def _member_type(dataset: h5py.Dataset, members: list[str]) -> np.dtype:
    return functools.reduce(lambda dtype, member: dtype[member].base, members, dataset.dtype.base)


def _kind(dtype: np.dtype, row_shape: tuple[int, ...], path: str, key: str) -> tuple[Kind, np.dtype]:
    if h5py.check_string_dtype(dtype):
        return "text", np.dtype(object)
    element = h5py.check_vlen_dtype(dtype)
    if element is not None and not row_shape and np.dtype(element).kind in "biuf":
        return "ragged", np.dtype(element)
    if dtype.kind not in "biufc":
        raise TrainkitError(
            f"{path}: {key} holds {dtype} in shape {row_shape}, which is neither numbers nor text. Leave it out."
        )
    return "number", dtype


def _constant(value: Any, whole: bool, shape: tuple[int, ...] | None = None) -> tuple[int | None, Column]:
    array = np.asarray(value)
    kind: Kind = "text" if array.dtype.kind in "OSU" else "number"
    array = decoded(array) if kind == "text" else array
    column = Column(
        lambda _, start, stop: np.broadcast_to(array, (stop - start, *array.shape)), array.dtype, array.shape, kind
    )
    if whole or array.size == 1 or shape is not None:
        return None, column
    return len(array), replace(column, read=lambda _, start, stop: array[start:stop], shape=array.shape[1:])


def _dataset(path: str, locking: bool, name: str, handles: Handles) -> h5py.Dataset:
    file = handles.get(path, lambda: _open_file(_source(path), path, locking), h5py.File.close)
    try:
        return handles.get((path, name), lambda: file[name])
    except KeyError:
        raise OSError(f"{name} is gone") from None


def _read_box(opened: Any, single: bool, handles: Handles, row: int, box: Box) -> np.ndarray:
    return opened(handles)[(*[row] * (not single), ..., *box)]


def _read_letters(opened: Any, single: bool, handles: Handles, start: int, stop: int) -> np.ndarray:
    """netCDF stores text as a last axis of single bytes."""
    letters = opened(handles)[()][None] if single else opened(handles)[start:stop]
    return decoded(letters.view(f"S{letters.shape[-1]}")[..., 0])


def _read(opened: Any, members: tuple[str, ...], single: bool, handles: Handles, start: int, stop: int) -> np.ndarray:
    dataset = opened(handles)
    if single and not dataset.shape and dataset.dtype.kind == "O":
        values = objects([dataset[()]])
    else:
        values = np.asarray(dataset[()])[None] if single else dataset[start:stop]
    for member in members:
        values = values[member]
    is_text = values.dtype.kind == "S" or (
        values.dtype.kind == "O" and values.size and isinstance(values.flat[0], bytes | str)
    )
    return decoded(values) if is_text else values

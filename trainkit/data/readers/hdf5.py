"""HDF5 files as columns. They are opened read-only, and nothing in them is unpickled."""

import functools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from trainkit.config.schema import FieldConfig
from trainkit.data.columns import BadData, Column, Handles, Kind, Part, keys_of, objects, read_bytes
from trainkit.data.readers.hdf5_checks import check_filters, check_virtual_sources, keys_present
from trainkit.errors import TrainkitError, listing, one_line, size, suggest

LARGEST_SAMPLE = 4 << 30  # bytes
SOURCE_KEYS, VOCABULARIES = "trainkit_keys", "trainkit_vocabularies"  # what `convert` adds to a file


def open_file(path: str, locking: bool) -> h5py.File:
    try:
        return h5py.File(path, "r", locking=None if locking else False)
    except OSError as error:
        if "to lock" in str(error) or "already open for write" in str(error):
            raise TrainkitError(
                f"{path} is locked by a writer, or its file system has no locks ({one_line(error)}). "
                "Close the writer, or set data.locking=false."
            ) from None
        state = "is truncated" if "truncated" in str(error) else "cannot be read as HDF5"
        raise BadData(path, f"the file {state} ({one_line(error)})", "Replace it") from None


def open_part(path: str, fields: Mapping[str, FieldConfig], whole: bool, locking: bool) -> Part:
    """`whole` takes the file as one sample; otherwise the first axis counts samples."""
    with open_file(path, locking) as file:
        try:
            converted = json.loads(file.attrs[SOURCE_KEYS]) if SOURCE_KEYS in file.attrs else {}
            found: dict[str, list[tuple[str, int | None, Column]]] = {}
            for name, config in (fields or _default_fields(file)).items():
                keys = keys_of(name, config)
                if converted.get(name) == keys:
                    rows, column = _column(file, path, name, name, whole, locking, True)
                    found[name] = [(name, rows, replace(column, stacked=True))]
                else:
                    found[name] = [
                        (str(key), *_column(file, path, name, str(key), whole, locking, bool(converted)))
                        for key in keys
                    ]
        except (OSError, KeyError, RuntimeError) as error:
            raise BadData(path, f"the file is damaged ({one_line(error)})", "Replace it") from None
    lengths = {key: rows for group in found.values() for key, rows, _ in group if rows is not None}
    if len(set(lengths.values())) > 1:
        counts = listing(f"{key} has {rows}" for key, rows in lengths.items())
        raise BadData(
            path, f"the fields differ in length: {counts}", "If each file is one sample, set data.layout=files"
        )
    columns = {name: [column for *_, column in group] for name, group in found.items()}
    return Part(path, next(iter(lengths.values()), 1), columns)


def _default_fields(file: h5py.File) -> dict[str, FieldConfig]:
    fields = {name: FieldConfig() for name in file if isinstance(file.get(name), h5py.Dataset)}
    if not fields:
        raise TrainkitError(
            f"{file.filename}: name what to read in data.fields. The keys are: {listing(keys_present(file))}."
        )
    return fields


def _column(
    file: h5py.File, path: str, field: str, key: str, whole: bool, locking: bool, converted: bool
) -> tuple[int | None, Column]:
    """A column and its length, which is None for a single value that all rows share."""
    node, members = _walk(file, path, field, key)
    if not isinstance(node, h5py.HLObject):
        return _constant(node, whole)
    attributes = node.attrs if h5py.h5a.get_num_attrs(node.id) else {}  # each look-up costs, in each file
    words = file.get(f"{VOCABULARIES}/{key}") if converted else None
    labels = _labels(file, node, attributes, words)
    if isinstance(node, h5py.Group):
        if labels is None:
            encoding = attributes.get("encoding-type")
            what = f"a {encoding} group" if encoding else "a group"
            raise TrainkitError(
                f"{path}: {key} is {what}, not a dataset. "
                f"Name one of its members ({listing(node)}), or store it densely."
            )
        node = node["codes"]
    dtype, shape = node.dtype, node.shape
    if shape is None:
        raise BadData(path, f"{key} is empty")
    for member in members:
        dtype, shape = dtype.base[member], shape + dtype.shape
    dtype, shape = dtype.base, shape + dtype.shape
    if dtype.names:
        raise TrainkitError(
            f"{path}: {key} is compound. Name one of its fields: {listing(f'{key}/{n}' for n in dtype.names)}."
        )
    single = whole or not node.shape
    row_shape = shape if single else shape[1:]
    if math.prod(row_shape) * dtype.itemsize > LARGEST_SAMPLE:
        raise BadData(
            path, f"one sample of {key} has shape {row_shape}, past the limit of {size(LARGEST_SAMPLE)} (4 GiB)"
        )
    kind, element = _kind(dtype, row_shape, path, key)
    offset = _offset(node, file)
    if offset is not None:
        read = functools.partial(_read_direct, path, offset, dtype, row_shape)
    else:
        check_filters(node, path, key)
        check_virtual_sources(node, path, key, locking)
        read = functools.partial(_read, node.file.filename, node.name, tuple(members), single, locking)
    if not node.shape and not whole:
        value = np.asarray(node[()])
        return _constant(functools.reduce(np.ndarray.__getitem__, members, value), False, row_shape)
    missing = attributes.get("_FillValue") if dtype.kind == "f" else None
    column = Column(
        read,
        element,
        () if kind == "ragged" else row_shape,
        kind,
        labels,
        is_category=words is not None,
        is_contiguous=offset is not None,
        chunk_rows=node.chunks[0] if not single and node.chunks else 1,
        missing=None if missing is None else float(np.ravel(missing)[0]),
    )
    return 1 if single else shape[0], column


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
        hint = suggest(key, keys_present(file), "keys present").rstrip(".")
        raise BadData(path, f"there is no key {key}. {hint}", f"Correct data.fields.{field}")
    return node.attrs[attribute], []


def _member_type(dataset: h5py.Dataset, members: list[str]) -> np.dtype:
    return functools.reduce(lambda dtype, member: dtype[member].base, members, dataset.dtype.base)


def _labels(file: h5py.File, node: Any, attributes: Any, names: Any) -> list[str] | dict[int, str] | None:
    """The names behind an enum, a converted vocabulary or an AnnData categorical."""
    if isinstance(node, h5py.Group):
        names = node.get("categories") if "codes" in node else None
    elif members := h5py.check_enum_dtype(node.dtype):
        return {int(value): name for name, value in members.items()}
    elif isinstance(reference := attributes.get("categories"), h5py.Reference):
        names = file[reference]
    return None if names is None else list(_decoded(names[()]))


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


def _offset(dataset: h5py.Dataset, file: h5py.File) -> int | None:
    """Where it starts, if its bytes in this very file are a NumPy array."""
    stored, dtype = dataset.id, dataset.dtype
    if dtype.kind not in "iuf" or stored.fileno != file.id.fileno or not stored.get_storage_size():
        return None
    return stored.get_offset() if stored.get_type() == h5py.h5t.py_create(dtype) else None


def _constant(value: Any, whole: bool, shape: tuple[int, ...] | None = None) -> tuple[int | None, Column]:
    array = np.asarray(value)
    kind: Kind = "text" if array.dtype.kind in "OSU" else "number"
    array = _decoded(array) if kind == "text" else array
    column = Column(
        lambda _, start, stop: np.broadcast_to(array, (stop - start, *array.shape)), array.dtype, array.shape, kind
    )
    if whole or array.size == 1 or shape is not None:
        return None, column
    return len(array), replace(column, read=lambda _, start, stop: array[start:stop], shape=array.shape[1:])


def _decoded(array: np.ndarray) -> np.ndarray:
    words = [each.decode("utf-8", "backslashreplace") if isinstance(each, bytes) else str(each) for each in array.flat]
    return objects(words).reshape(array.shape)


def _read_direct(
    path: str, offset: int, dtype: np.dtype, shape: tuple[int, ...], handles: Handles, start: int, stop: int
) -> np.ndarray:
    descriptor = handles.get(("bytes", path), lambda: os.open(path, os.O_RDONLY), os.close)
    return read_bytes(descriptor, offset + start * math.prod(shape) * dtype.itemsize, dtype, (stop - start, *shape))


def _read(
    path: str, name: str, members: tuple[str, ...], single: bool, locking: bool, handles: Handles, start: int, stop: int
) -> np.ndarray:
    file = handles.get(path, lambda: open_file(path, locking), h5py.File.close)
    dataset = handles.get((path, name), lambda: file[name])
    if single and not dataset.shape and dataset.dtype.kind == "O":
        values = objects([dataset[()]])
    else:
        values = np.asarray(dataset[()])[None] if single else dataset[start:stop]
    for member in members:
        values = values[member]
    is_text = values.dtype.kind == "S" or (
        values.dtype.kind == "O" and values.size and isinstance(values.flat[0], bytes | str)
    )
    return _decoded(values) if is_text else values

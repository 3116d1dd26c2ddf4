"""What must be the same in all files that a model sees: units, coordinates, and the order of genes."""

import os

import h5py
import numpy as np
import xxhash

from trainkit.config.data_schema import FieldConfig
from trainkit.data.encoding import Encoding
from trainkit.data.readers.hdf5 import anndata, netcdf
from trainkit.data.readers.hdf5.attributes import decoded, text_of
from trainkit.errors import TrainkitError

Facts = dict[str, str]  # a description by subject, such as "units"
UNITS = "units"


def layout_of(node: h5py.HLObject, has_rows: bool, free_axes: int) -> Facts:
    """What the places within one sample stand for. Along the last `free_axes`, only the direction counts."""
    if (genes := anndata.genes(node)) is not None:
        return {"genes (var)": _summary(genes)}
    if not isinstance(node, h5py.Dataset):
        return {}
    if members := h5py.check_enum_dtype(node.dtype):
        return {"enum": _summary(np.array(sorted(f"{code}={name}" for name, code in members.items())))}
    dimensions = netcdf.dimensions(node) if h5py.h5a.get_num_attrs(node.id) else []
    own = [each for each in dimensions[has_rows:] if each is not None]
    if len(own) < len(dimensions) - has_rows or not own:
        return {}
    facts = {} if any("phony_dim" in _name(each) for each in own) else {"dimensions": ", ".join(map(_name, own))}
    for index, coordinate in enumerate(own):
        if _is_place(coordinate):
            is_free = index >= len(own) - free_axes
            subject = f"{'direction' if is_free else 'coordinate'} {_name(coordinate)}"
            facts[subject] = _direction(coordinate[()]) if is_free else _summary(coordinate[()])
    for name in [] if free_axes else text_of(node.attrs, "coordinates").split():
        other = node.parent.get(name)
        is_over_own = isinstance(other, h5py.Dataset) and all(each in own for each in netcdf.dimensions(other))
        if is_over_own and _is_place(other):
            facts[f"coordinate {name}"] = _summary(other[()])
    return {subject: fact for subject, fact in facts.items() if fact}


def require_same(facts: Facts, column: str, field: str, config: FieldConfig, where: str, encoding: Encoding) -> None:
    """Compare a column's facts with those of the files before. The first file that states one settles it."""
    for subject, fact in facts.items():
        kind = UNITS if subject == UNITS else "coordinates"
        if kind in (config.may_differ or ()):
            continue
        known = encoding.facts.setdefault(column, {})
        if subject not in known:
            encoding.witnesses[column, subject], known[subject] = where, fact
        if known[subject] != fact:
            other = encoding.witnesses.get((column, subject), "the data that the weights were trained on")
            fix = "Convert the values" if kind == UNITS else "Reindex the file, as in data.reindex_like(other)"
            fix = "Put them in one order, as in cells[:, other.var_names]" if subject.startswith("genes") else fix
            raise TrainkitError(
                f"{where} differs in its {subject}: it has {fact}, but {other} has {known[subject]}. "
                f"{fix}. If the difference is harmless, set data.fields.{field}.may_differ=[{kind}]."
            )


def _name(node: h5py.Dataset) -> str:
    return os.path.basename(node.name)


def _is_place(coordinate: h5py.Dataset) -> bool:
    """Times and single values tell samples apart, and so differ by nature."""
    has_values = coordinate.ndim and coordinate.size and not netcdf.is_bare_dimension(coordinate)
    return bool(has_values) and " since " not in text_of(coordinate.attrs, "units")


def _direction(values: np.ndarray) -> str:
    if values.dtype.kind not in "iuf" or values.size < 2:
        return ""
    return "rising values" if values.flat[1] > values.flat[0] else "falling values"


def _summary(values: np.ndarray) -> str:
    if values.dtype.kind in "iuf":  # one file may store as float32 what another stores as float64
        rounded = values.astype(np.float64 if values.dtype.kind != "f" and np.abs(values).max() > 2**24 else np.float32)
        ends, data = [f"{each:g}" for each in rounded.flat[[0, -1]]], (rounded + 0).tobytes()
    else:
        words = decoded(values).ravel().tolist()
        ends, data = [each[:40] for each in (words[0], words[-1])], "\0".join(words).encode()
    return f"{values.size:,} from {ends[0]} to {ends[1]} (checksum {xxhash.xxh32_hexdigest(data)})"

"""Faults that HDF5 would report late, obscurely or not at all."""

import contextlib
import os
from collections.abc import Iterator

import h5py

from trainkit.data.readers.hdf5.remote import refuse_other_files
from trainkit.data.stores.columns import BadData
from trainkit.errors import TrainkitError

_MOST_KEYS = 200


def check_filters(dataset: h5py.Dataset, path: str, key: str) -> None:
    if not dataset.chunks:
        return
    properties = dataset.id.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            import hdf5plugin  # noqa: F401 - importing it registers its filters

        if not h5py.h5z.filter_avail(code):
            raise TrainkitError(
                f"{path}: {key} is compressed with the filter {name.decode(errors='replace')} (number {code}), which "
                "neither h5py nor hdf5plugin has. Rewrite the file with gzip, or put that plugin on HDF5_PLUGIN_PATH."
            )


def refuse_pandas(file: h5py.File, path: str) -> None:
    """Raise if the file is a pandas HDFStore, whose columns are packed into blocks with pickled names."""
    if file.visititems(lambda _, node: "pandas_type" in node.attrs or None):
        raise TrainkitError(
            f"{path} is a pandas HDFStore, whose columns are not datasets. Save it again as Parquet, with "
            f"pandas.read_hdf({path!r}).to_parquet(...)."
        )


def virtual_sources(dataset: h5py.Dataset, path: str, key: str, locking: bool, depth: int = 8) -> Iterator[str]:
    """The files behind a virtual dataset. HDF5 reads a missing one as fill values, without a word."""
    refuse_other_files(dataset, path, key)
    if not dataset.is_virtual:
        return
    own = dataset.file.filename
    for name, source in dict.fromkeys((each.file_name, each.dset_name) for each in dataset.virtual_sources()):
        name, source = (each.replace("%b", "0").replace("%%", "%") for each in (name, source))
        folder = os.path.dirname(os.path.abspath(own))
        prefix = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder)
        places = [os.path.join(at, name) for at in (prefix or folder, folder, "")]
        places.append(os.path.join(folder, os.path.basename(name)))
        missing = BadData(
            path, f"{key} is virtual, and its source {source} in {name} is missing or unreadable", "Restore it"
        )
        try:
            with contextlib.ExitStack() as stack:
                file = dataset.file
                if name != ".":
                    found = next(filter(os.path.isfile, places), name)
                    file = stack.enter_context(h5py.File(found, "r", locking=None if locking else False))
                    yield file.filename
                if not isinstance(file.get(source), h5py.Dataset) or not depth:
                    raise missing
                check_filters(file[source], path, key)
                yield from virtual_sources(file[source], path, key, locking, depth - 1)
        except OSError:
            raise missing from None


def keys_present(file: h5py.File) -> list[str]:
    """The keys that a field could name: datasets and their compound fields, then attributes."""
    keys, attributes = [], [f"@{name}" for name in file.attrs]

    def visit(name: str, node: h5py.HLObject) -> bool | None:
        if isinstance(node, h5py.Dataset):
            keys.extend([f"{name}/{member}" for member in node.dtype.names] if node.dtype.names else [name])
        attributes.extend(f"{name}@{attribute}" for attribute in node.attrs)
        return len(keys) > _MOST_KEYS or None

    file.visititems(visit)
    return keys + attributes

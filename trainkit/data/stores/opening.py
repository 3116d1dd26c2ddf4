"""From a list of files to a store."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping

from trainkit.config.data_schema import DataConfig
from trainkit.config.kinds import Key
from trainkit.data.encoding import Encoding
from trainkit.data.files import File, data_files, group_names, to_be_opened
from trainkit.data.stores.columns import BadData, Part, Prepare, Skipped, or_all
from trainkit.data.stores.parts import ConcatStore, FileStore, PartStore
from trainkit.errors import TrainkitError, listing

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Purpose:
    """What a split is read for, where that changes how it is read."""

    every_row: bool = False  # results are matched to the rows by their order
    optional: tuple[str, ...] = ()  # fields that the files may lack
    unread: tuple[str, ...] = ()  # fields that `predict` does not need, and windows therefore leave out
    ends_in: str | None = None  # the split that is the last of its samples, for which files must be in time order
    series: Mapping[str, Key] = dataclasses.field(default_factory=dict)  # by setting: bounds windows, if files have it
    grouping: Mapping[str, Key] = dataclasses.field(default_factory=dict)  # by setting, such as data.balance
    kept: Mapping[str, Key] = dataclasses.field(default_factory=dict)  # by its name in the output


def open_store(
    files: list[File], key: str, purpose: Purpose, config: DataConfig, encoding: Encoding, skipped: Skipped
) -> PartStore:
    files, are_hdf5 = data_files(files, key, encoding.rules)
    paths = [file.path for file in files]
    if optional := (*purpose.optional, *(setting for setting in purpose.series if setting in config.fields)):
        purpose = dataclasses.replace(purpose, optional=optional)
        config = _without_absent(paths[0], optional, config, encoding) if are_hdf5 else config
    if config.layout == "files" and not are_hdf5:
        raise TrainkitError(f"data.layout=files reads HDF5, but {paths[0]} is not. For a table, set data.layout=rows.")
    store: PartStore | None
    if config.layout == "files":
        store = FileStore(paths, config, encoding, skipped)
    else:
        parts, prepare = (
            (list(_hdf5_parts(paths, config, encoding, skipped)), None)
            if are_hdf5
            else _table_parts(files, purpose, config, encoding, skipped)
        )
        store = ConcatStore(parts, config, encoding, skipped, prepare) if parts else None
    if store is None or not store.fields or not store.samples:
        cause = next((f" For example, {each['file']}: {each['reason']}." for each in skipped.records.values()), "")
        raise TrainkitError(
            f"{key}: there is no usable sample in {listing(paths, 3)}.{cause} Give data with rows in it."
        )
    store.group_names = group_names(files)
    return store


def _without_absent(path: str, optional: tuple[str, ...], config: DataConfig, encoding: Encoding) -> DataConfig:
    from trainkit.data.readers.hdf5 import parts as hdf5

    fields = dict(config.fields)
    for name in optional:
        try:
            hdf5.open_part(path, {name: fields[name]}, config, encoding)
        except BadData:
            del fields[name]
    patch = dataclasses.replace(config.patch, fields=[name for name in config.patch.fields if name in fields])
    return dataclasses.replace(config, fields=fields, patch=patch)


def _hdf5_parts(paths: list[str], config: DataConfig, encoding: Encoding, skipped: Skipped) -> Iterator[Part]:
    from trainkit.data.readers.hdf5 import parts as hdf5

    fields = config.fields
    for path in to_be_opened(paths):
        try:
            part = hdf5.open_part(path, fields, config, encoding)
        except BadData as bad:
            skipped.add(bad)
            continue
        fields = or_all(fields, part.columns.keys)
        if part.rows:
            yield part


def _table_parts(
    files: list[File], purpose: Purpose, config: DataConfig, encoding: Encoding, skipped: Skipped
) -> tuple[list[Part], Prepare | None]:
    from trainkit.data.readers.tabular import parse_cache
    from trainkit.data.readers.tabular.blocks import Request

    unpacked = (f"data.fields.{name}.unpack" for name, field in config.fields.items() if field.unpack)
    if key := "data.patch" if config.patch.size else next(unpacked, None):
        raise TrainkitError(f"{key} is for HDF5 and netCDF, and {files[0].path} is a table. Remove it.")
    request = Request(
        config.fields, config.csv, skipped, log.warning, purpose.every_row, purpose.optional, encoding.rules
    )
    return parse_cache.parts_of(files, request, config.cache)

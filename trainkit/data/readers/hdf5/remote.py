"""HDF5 on a file object, as a remote file is. HDF5 then sees nothing but that one file."""

import contextlib
import struct
from collections.abc import Iterator
from typing import IO, Any

import h5py

from trainkit.data.storage import storage_of
from trainkit.errors import TrainkitError, listing

_HEADER, _CHILDREN = 24, 64  # bytes before the entries of a node in the usual index of chunks, and room for so many
_FIX = "Only a disk can serve that. Name the files that hold the data, or join them with command=convert on a disk."


class Watched:
    """A file object that learns from what HDF5 reads."""

    def __init__(self, file: IO[bytes], path: str) -> None:
        self._file, self._path = file, path
        self.read, self.seek, self.tell = file.read, file.seek, file.tell
        self.starts_read = 0  # HDF5 looks there only when it opens a file

    def readinto(self, buffer: Any) -> int:
        self.starts_read += not self.tell()
        count = self._file.readinto(buffer)  # type: ignore[attr-defined]
        node = memoryview(buffer).cast("B")[:count]
        if node[:5] == b"TREE\x01" and count > _HEADER and node[5]:
            self._fetch_children(node)
        return count

    def _fetch_children(self, node: memoryview) -> None:
        """HDF5 would ask for the nodes of an index one after another, and they lie scattered among the chunks."""
        key, rest = divmod(len(node) - _HEADER - 8 * _CHILDREN, _CHILDREN + 1)
        (used,) = struct.unpack_from("<H", node, 6)
        if key > 0 and not rest and used <= _CHILDREN:
            children = [child for (child,) in struct.iter_unpack(f"<{key}xQ", node[_HEADER:][: used * (key + 8)])]
            storage_of(self._path).fetch(self._path, [(child, child + len(node)) for child in children])


@contextlib.contextmanager
def refusing_links(file: h5py.File, source: str | Watched, path: str) -> Iterator[None]:
    """Raise if the block followed a link to another file, for which HDF5 takes the same file object again."""
    if isinstance(source, str):
        yield
        return
    before = source.starts_read
    try:
        yield
    finally:
        if source.starts_read > before:
            links = []

            def note(name: str, link: Any) -> None:
                if isinstance(link, h5py.ExternalLink):
                    links.append(f"{name} to {link.filename}")

            file.visititems_links(note)
            raise TrainkitError(f"{path} has external links ({listing(links, 3)}). {_FIX}") from None


def refuse_other_files(dataset: h5py.Dataset, path: str, key: str) -> None:
    """Raise if a dataset keeps its values in files that its storage cannot lead to."""
    if storage_of(path).follows_links:
        return
    sources = [each.file_name for each in dataset.virtual_sources()] if dataset.is_virtual else []
    if others := sorted({*sources, *(name for name, _, _ in dataset.external or ())} - {"."}):
        kind = "is a virtual dataset over" if sources else "has external storage in"
        raise TrainkitError(f"{path}: {key} {kind} {listing(others, 3)}. {_FIX}")

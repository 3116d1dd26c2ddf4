"""Parsing tables, a block at a time, into a `Parsed` file."""

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.base.console import Progress
from trainkit.config.data_schema import FieldConfig
from trainkit.data.files import File, size_of, to_be_opened
from trainkit.data.ids import words
from trainkit.data.readers.tabular.blocks import Block, Request
from trainkit.data.readers.tabular.formats import blocks
from trainkit.data.readers.tabular.parsed import Extent, Index, Parsed, PartEntry, Place
from trainkit.data.readers.tabular.values import FieldReader, Values
from trainkit.data.stores.columns import KEPT, Skipped, key_of

_WAITING = 256 << 20  # bytes of ids, over all fields, that may wait to be numbered
_ANNOUNCED = 32 << 20  # bytes; a smaller table is parsed before anyone wonders
_ITEM = r"""('[^']*'|"[^"]*"|[-+.0-9e]+)"""
_LIST = rf"""^\[\s*('[^']*'|"[^"]*"|{_ITEM}([,\s]+{_ITEM})+)\s*\]$"""


class Parser:
    def __init__(self, out: Parsed, request: Request, room: float = math.inf) -> None:
        """If the values come to more than `room` bytes, none of them is kept."""
        self._out, self._warnings, self._room, self._bytes = out, list[str](), room, 0
        self._request = dataclasses.replace(
            request, warn=self._warnings.append, skipped=Skipped(request.skipped.allowed)
        )
        self._readers: dict[str, FieldReader] = {}
        counted = {name: each for name, each in request.fields.items() if each.is_category and not each.hash}
        owners = {each.owner(name) for name, each in counted.items() if not name.startswith(KEPT)}
        self._dictionaries = {name: words.Dictionary(_WAITING // max(len(owners), 16)) for name in sorted(owners)}
        self._codes: dict[str, list[tuple[int, int]]] = defaultdict(list)  # where they are, and how many

    def parse(self, files: Sequence[File], source: str) -> Index:
        sizes, done, parts = [size_of(file.path) for file in files], 0, []
        total = sum(sizes)
        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(Progress("parsing, in MB", total // 10**6, visible=total > _ANNOUNCED))
            for number, file in enumerate(to_be_opened(files, lambda file: file.path)):
                row = 0
                for block in stack.enter_context(contextlib.closing(blocks(file, self._request))):
                    parts += self._parts(file.path, number, block, row)
                    if self._bytes > self._room:
                        self._out.clear()
                        self._codes.clear()
                    row += len(block.lines)
                    progress.advance((done + block.position) // 10**6)
                    if total > _ANNOUNCED:
                        progress.note(f"parsing {file.path}: {(done + block.position) / total:.0%}", every=10)
                done += sizes[number]
        labels = {name: self._sort(name, files[0].path) for name in list(self._dictionaries)}
        pa.default_memory_pool().release_unused()
        skipped = list(self._request.skipped.records.values())
        return Index(
            source=source,
            bytes=self._bytes,
            is_whole=self._bytes <= self._room,
            parts=parts,
            labels=labels,
            warnings=self._warnings,
            skipped=skipped,
        )

    def _parts(self, path: str, file_number: int, block: Block, first_row: int) -> list[PartEntry]:
        if not self._readers:  # the first file settles which fields there are
            fields = {name: self._request.fields.get(name, FieldConfig()) for name in block.cells}
            self._request = dataclasses.replace(self._request, fields=fields, optional=())
            self._readers = {
                name: FieldReader(name, each, self._request)
                for name, each in fields.items()
                if not name.startswith(KEPT)
            }
        good = np.ones(len(block.lines), bool)
        was_text = {name: reader.is_text for name, reader in self._readers.items()}
        values = {name: reader.read(path, block, good) for name, reader in self._readers.items()}
        if not good.any():
            return []
        lines = block.lines[good]
        kept = {name: cells[0][1].filter(good) for name, cells in block.cells.items() if name.startswith(KEPT)}
        seams = np.unique(np.searchsorted(lines, block.seams))
        entry = PartEntry(
            file=path,
            file_number=file_number,
            rows=len(lines),
            first_row=first_row,
            seams=seams[(seams > 0) & (seams < len(lines))].tolist(),
            gaps=np.unique(np.searchsorted(lines, [*block.dropped, *block.lines[~good]])).tolist(),
            bad=np.flatnonzero(~good).tolist(),
            fields={
                name: store_values(self._out, self._readers[name], each, good, self._encode)
                for name, each in values.items()
            },
            kept={name: self._out.append_arrow(array) for name, array in kept.items()},
        )
        for name, extent in entry["fields"].items():
            extent["was_text"] = was_text[name]
            self._bytes += extent["bytes"]
        self._bytes += sum(length for _, length in entry["kept"].values())
        return [entry]

    def _encode(self, extent: Extent, ids: words.Words) -> None:
        self._dictionaries[extent["labels"]].add(ids, functools.partial(self._store_codes, extent))

    def _store_codes(self, extent: Extent, codes: np.ndarray) -> None:
        if self._bytes <= self._room:
            extent["start"] = self._out.append(codes)
            self._codes[extent["labels"]].append((extent["start"], len(codes)))

    def _sort(self, name: str, path: str) -> tuple[int, Place]:
        """Put a field's words in the order of a vocabulary, and renumber its codes to match."""
        dictionary = self._dictionaries.pop(name)
        dictionary.flush()
        order = words.in_order(dictionary.words)
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order))
        for start, count in self._codes[name]:
            self._out.write(start, ranks.take(self._out.read(start, np.int32, count)))
        for fault in _mangled_ids(dictionary.words, f"{key_of(name)}: {path}"):
            self._request.refuse(fault)
        return len(order), self._out.append_arrow(dictionary.words.take(order))


def store_values(
    out: Parsed, reader: FieldReader, values: Values, good: np.ndarray, encode: Callable[[Extent, words.Words], None]
) -> Extent:
    """Append the `good` rows. A category's ids go to `encode`, which stores their codes."""
    config, flat, lengths, before = reader.config, values.flat, values.lengths, out.size
    extent = Extent(kind="number", dtype="", shape=[], floating=values.is_floating, bytes=0)
    if lengths is not None:
        flat, lengths = flat if good.all() else flat.take(np.flatnonzero(good.repeat(lengths))), lengths[good]
        extent["kind"], extent["shape"] = "ragged", [int(lengths.max())]
        extent["bounds"] = out.append(np.concatenate([[0], lengths.cumsum()]).astype(np.int64))
    elif isinstance(config.key, list):
        extent["shape"] = [len(config.key)]
        cells = flat if isinstance(flat, np.ndarray) else np.arange(len(flat))
        cells = cells.reshape(-1, len(good)).T[good].reshape(-1)
        flat = cells if isinstance(flat, np.ndarray) else flat.take(cells)
    elif not good.all():
        flat = flat.take(np.flatnonzero(good))

    if config.hash:
        encoded = flat.dictionary_encode()
        flat, extent["hashed"] = words.hashed(encoded.dictionary, config.hash)[encoded.indices.to_numpy()], True
    elif config.is_category:
        extent["dtype"], extent["labels"] = "<i4", config.owner(reader.name)
        extent["bytes"] = out.size - before + 4 * len(flat)
        encode(extent, flat)
        return extent
    elif not isinstance(flat, np.ndarray):
        arrays = words.to_arrays(flat)
        flat, extent["bounds"] = arrays["text"], out.append(arrays["offsets"])
        extent["kind"], extent["shape"] = "text", [len(flat) // (8 * int(good.sum()))]
    extent["dtype"], extent["start"] = flat.dtype.str, out.append(flat)
    extent["bytes"] = out.size - before
    return extent


def _mangled_ids(ids: words.Words, where: str) -> list[str]:
    found, pointed = [], ids.filter(pc.match_substring(ids, "."))
    if len(rounded := pointed.filter(pc.match_substring_regex(pointed, r"^[0-9]\.[0-9]+[eE]\+0?[1-9][0-9]$"))):
        found.append(
            f"{where} has ids such as {rounded[0].as_py()}, which were saved as floats and may have lost digits. "
            "Save that column as text or as integers."
        )
    bracketed = ids.filter(pc.starts_with(ids, "["))
    lists = bracketed.filter(pc.match_substring_regex(bracketed, _LIST))
    if len(lists) and 2 * len(bracketed) >= len(ids):
        found.append(
            f"{where} has cells such as {lists[0].as_py()[:80]}, which are lists, and would each be one id. Save "
            "the table as Parquet or JSON Lines, which can hold those."
        )
    return found

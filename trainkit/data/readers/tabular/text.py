"""A text file as blocks of whole lines, unpacked and decoded."""

import codecs
import itertools
import os
import re
from collections.abc import Iterator

import pyarrow as pa
import webencodings

from trainkit import limits
from trainkit.data.storage import storage_of
from trainkit.errors import TrainkitError

LINE_END = r"\r\n|\r|\n"
_BLOCK = 1 << 22  # bytes; the order of a table that is shuffled by blocks depends on it
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_SET_ENCODING = (
    "Correct it, or set data.csv.encoding to the file's own, such as cp1252 or shift_jis. "
    "A file that is not HDF5, Parquet or text needs data.reader."
)


def plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


class TextFile:
    def __init__(self, path: str, encoding: str | None = None, fix: str = _SET_ENCODING) -> None:
        """A byte order mark comes before `encoding`. `fix` is what to say about bytes that cannot be decoded."""
        self.path, self._encoding, self._fix = path, encoding or "UTF-8", fix
        self.position = 0  # in the bytes on the disk

    def blocks(self) -> Iterator[str]:
        """The text in blocks of whole lines, with their line ends as they are."""
        rest, line = "", 1
        for text, following in itertools.pairwise(itertools.chain(self._decoded(), [""])):
            text = rest + text
            stop = len(text) - bool(following and text.endswith("\r"))  # its \n may be in the next block
            end = max(text.rfind("\n", 0, stop), text.rfind("\r", 0, stop)) + 1
            if len(text) > limits.LINE_BYTES:  # only the first line can be longer than a block
                length = len(re.split(LINE_END, text, maxsplit=1)[0])
                what = f"The number of characters in {self.path}, line {line}"
                limits.require(length, limits.LINE_BYTES, what, "Put each row on a line of its own, or use Parquet.")
            block, rest = text[:end], text[end:]
            line += _count_lines(block)
            if block:
                yield block
        if rest:
            yield rest + "\n"

    def _decoded(self) -> Iterator[str]:
        fallback = webencodings.Encoding(self._encoding, codecs.lookup(self._encoding))
        line = 1
        try:
            for text in webencodings.iter_decode(self._raw(), fallback, errors="strict")[0]:
                line += _count_lines(text)
                yield text
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += _count_lines(error.object[: error.start].decode(error.encoding, "replace"))
            raise TrainkitError(f"{self.path}, line {line}: this is not {self._encoding} text. {self._fix}") from None

    def _raw(self) -> Iterator[bytes]:
        compression = _COMPRESSIONS.get(os.path.splitext(self.path.lower())[1])
        storage = storage_of(self.path)
        source = storage.for_library(self.path)
        file = pa.OSFile(source) if isinstance(source, str) else pa.PythonFile(source, "r")
        storage.fetch(self.path, [(0, storage.lookahead)])
        with file, pa.input_stream(file, compression) as stream:
            while raw := stream.read(_BLOCK):
                self.position = file.tell()
                storage.fetch(self.path, [(self.position, self.position + storage.lookahead)])
                yield raw


def _count_lines(text: str) -> int:
    return text.count("\n") or text.count("\r")

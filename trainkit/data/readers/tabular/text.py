"""A text file as blocks of whole lines, unpacked and decoded."""

import codecs
import logging
import os
from collections.abc import Callable, Iterator

import pyarrow as pa

from trainkit.charset import GUESSED, encoding_of
from trainkit.errors import TrainkitError

log = logging.getLogger(__name__)

_BLOCK = 1 << 22  # bytes; the order of a table that is shuffled by blocks depends on it
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


class TextFile:
    def __init__(self, path: str, encoding: str | None = None, warn: Callable[[str], None] = log.warning) -> None:
        self.path, self._encoding, self._warn = path, encoding, warn
        self.position = 0  # in the bytes on the disk

    def blocks(self) -> Iterator[str]:
        """The text in blocks of whole lines, with plain newlines."""
        rest, is_first = "", True
        for text, is_last in self._decoded():
            text, is_first = rest + text.removeprefix("\ufeff" * is_first), False
            held = "\r" if not is_last and text.endswith("\r") else ""
            if "\r" in text:
                text = text.removesuffix(held).replace("\r\n", "\n").replace("\r", "\n")
            end = text.rfind("\n") + 1
            rest = text[end:] + held
            if end:
                yield text[:end]
        if rest:
            yield rest + "\n"

    def _decoded(self) -> Iterator[tuple[str, bool]]:
        decoder, lines = None, 0
        for raw, is_last in self._raw():
            if not self._encoding and (not raw.isascii() or b"\0" in raw[:1000]):  # until then, all agree
                self._encoding = self._detected(raw, is_last)
            if self._encoding and not decoder:
                decoder = codecs.getincrementaldecoder(self._encoding)()
            try:
                text = decoder.decode(raw, is_last) if decoder else raw.decode("ascii")
            except UnicodeError as error:
                line = lines + raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
                raise TrainkitError(
                    f"{self.path}, line {line}: this is not {self._encoding} text. "
                    "Correct it, or set data.csv.encoding to the file's own, such as cp1252 or shift_jis."
                ) from None
            lines += text.count("\n")
            yield text, is_last

    def _raw(self) -> Iterator[tuple[bytes, bool]]:
        compression = _COMPRESSIONS.get(os.path.splitext(self.path.lower())[1])
        with pa.OSFile(self.path) as file, pa.input_stream(file, compression) as stream:
            raw = stream.read(_BLOCK)
            while raw:
                self.position, following = file.tell(), stream.read(_BLOCK)
                yield raw, not following
                raw = following

    def _detected(self, raw: bytes, is_whole: bool) -> str:
        end = raw.rfind(b"\n")
        encoding = encoding_of(raw if is_whole or end < 0 else raw[: end + end % 2])  # cut between two characters
        if not encoding:
            zero = f": byte {raw.find(0) + 1} is zero (NUL)" if 0 in raw else ""
            raise TrainkitError(
                f"{self.path} is not HDF5, Parquet, or text in UTF-8, UTF-16 or Windows-1252{zero}. Set "
                "data.csv.encoding, save it as CSV, or read it through data.reader."
            )
        if encoding == GUESSED:
            self._warn(
                f"{self.path} is not valid UTF-8, so it is read as Windows-1252. If its letters come out wrong, set "
                "data.csv.encoding to its own, such as shift_jis, or remove the stray bytes."
            )
        return encoding

"""The ids of a category as text, in Arrow arrays, which cost an id its length and eight bytes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

Words = Any  # an Arrow array of TEXT, without nulls
TEXT = pa.large_string()
_AT_ONCE = 1 << 16  # words that are Python objects at one time
_HASHED_TOGETHER = 1 << 18  # distinct words
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Labels:
    """The words that a column's integers stand for. They are read when needed, and not kept."""

    def __init__(
        self, count: int, load: Callable[[], Words], is_sorted: bool = False, codes: np.ndarray | None = None
    ) -> None:
        """`codes` are the integers, in rising order, unless those count from 0."""
        self.count, self.load, self.is_sorted, self._codes = count, load, is_sorted, codes
        self.rows: dict[object, np.ndarray] = {}  # of each word, for each vocabulary that has been asked

    def places(self, codes: np.ndarray) -> np.ndarray:
        """A code that has no word, such as -1, stands for the empty one, which comes after the last."""
        if self._codes is not None:
            found = self._codes.searchsorted(codes)
            return np.where(self._codes.take(found, mode="clip") == codes, found, self.count)
        if not codes.size or 0 <= codes.min() <= codes.max() < self.count:
            return codes
        return np.where((codes < 0) | (codes >= self.count), self.count, codes.astype(np.int64))

    def with_empty(self) -> Words:
        return pa.concat_arrays([self.load(), pa.array([""], TEXT)])


def mask(array: Any) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def as_words(array: Any) -> Words:
    """Any Arrow array as text. An id that was saved as a float is the same as one saved as an integer."""
    if pa.types.is_floating(array.type):
        array = array.cast(pa.float64()) if array.type == pa.float16() else array
        array = pc.if_else(pc.is_nan(array), None, array)
        is_whole = pc.and_(pc.equal(pc.floor(array), array), pc.less(pc.abs(array), 2.0**63))
        array = pc.if_else(is_whole, array.cast(pa.int64(), safe=False).cast(TEXT), array.cast(TEXT))
    return array.cast(TEXT).fill_null("")


def distinct(values: np.ndarray, labels: Labels | None = None) -> tuple[Words, np.ndarray]:
    """The different words among some stored values, and the place of each value among them."""
    if labels:
        used, places = np.unique(labels.places(values), return_inverse=True)
        return labels.with_empty().take(used), places
    flat = values.reshape(-1)
    flat = flat.astype(np.float64 if flat.dtype.kind == "f" else flat.dtype.newbyteorder("="), copy=False)
    encoded = pa.array(flat, TEXT if flat.dtype == object else None).dictionary_encode()
    return as_words(encoded.dictionary), encoded.indices.to_numpy().reshape(values.shape)


def in_order(words: Words) -> np.ndarray:
    """The argsort of words: numbers come first, in numeric order, and then the others."""
    is_number = mask(pc.ascii_is_decimal(words))
    numbers, others = np.flatnonzero(is_number), np.flatnonzero(~is_number)
    written, rest = words.take(numbers), words.take(others)
    by_value = _argsort(written, written.cast(pa.float64()).to_numpy(), _by_value)
    return np.concatenate([numbers[by_value], others[_argsort(rest, _prefixes(rest), pc.sort_indices)]])


def _argsort(words: Words, keys: np.ndarray, exactly: Callable[[Words], Any]) -> np.ndarray:
    """Sort by numeric keys, which is several times as fast as comparing text. `exactly` settles their ties."""
    order = keys.argsort()
    keys = keys[order]
    repeats = np.flatnonzero(keys[1:] == keys[:-1])
    is_tied = np.zeros(len(keys), bool)
    is_tied[repeats] = is_tied[repeats + 1] = True
    tied = order[is_tied]
    order[is_tied] = tied[exactly(words.take(tied)).to_numpy()]
    return order


def _by_value(numbers: Words) -> Any:
    digits = pc.ascii_ltrim(numbers, "0")
    keys = pa.table({"length": pc.binary_length(digits), "digits": digits, "written": numbers})
    return pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])


def _prefixes(words: Words) -> np.ndarray:
    """The first eight bytes of each word, padded with zeros, as a number that sorts as they do."""
    offsets, text = to_arrays(words).values()
    from_each_byte = np.ndarray(len(text) + 1, ">u8", np.pad(text, (0, 8)), strides=(1,))
    excess = 8 * (8 - np.diff(offsets).clip(max=8)).astype(np.uint64)
    return from_each_byte[offsets[:-1]] >> excess << excess


def hashes(words: Words) -> np.ndarray:
    """XXH3-64 of each word's UTF-8."""
    out, raw = np.empty(len(words), np.uint64), words.view(pa.large_binary())
    for start in range(0, len(words), _AT_ONCE):
        some = raw[start : start + _AT_ONCE].to_numpy(zero_copy_only=False)
        out[start : start + len(some)] = np.fromiter(map(xxhash.xxh3_64_intdigest, some), np.uint64, len(some))
    return out


def hashed(words: Words, rows: int) -> np.ndarray:
    return (hashes(as_integers(words)) % np.uint64(rows)).astype(np.int64)


def as_integers(words: Words) -> Words:
    """7.0 becomes 7. pandas writes the first for an integer column that has a gap."""
    if not pc.any(pc.ends_with(words, ".0")).as_py():
        return words
    return pc.replace_substring_regex(words, r"^(-?[0-9]+)\.0$", r"\1")


def respelled(words: Words) -> Words:
    """7.0 becomes 7, and 7 becomes 7.0."""
    with_point = pc.replace_substring_regex(words, r"^(-?[0-9]+)$", r"\1.0")
    return pc.if_else(pc.ends_with(words, ".0"), as_integers(words), with_point)


def to_arrays(words: Words) -> dict[str, np.ndarray]:
    """Word `i` is the UTF-8 in `text[offsets[i] : offsets[i + 1]]`."""
    _, offsets, text = words.buffers()
    bounds = np.frombuffer(offsets, np.int64)[words.offset :][: len(words) + 1] if len(words) else np.zeros(1, np.int64)
    return {"offsets": bounds - bounds[0], "text": np.frombuffer(text or b"", np.uint8)[bounds[0] : bounds[-1]]}


def from_arrays(offsets: np.ndarray, text: np.ndarray) -> Words:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))


class Dictionary:
    """Numbers words in the order in which they first come, in memory that grows only with the distinct ones.

    Arrow cannot add to a hash table, so words wait until they outweigh the known ones, and all are hashed again.
    """

    def __init__(self, patience: int = 1 << 20) -> None:
        """`patience` is the bytes that may always wait."""
        self.words: Words = pa.array([], TEXT)
        self._patience, self._waiting_bytes = patience, 0
        self._waiting: list[tuple[Words, Callable[[np.ndarray], None]]] = []

    def add(self, words: Words, take_codes: Callable[[np.ndarray], None]) -> None:
        self._waiting.append((words, take_codes))
        self._waiting_bytes += words.nbytes
        if self._waiting_bytes > max(self._patience, 2 * self.words.nbytes):
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        everything, done = pa.concat_arrays([self.words, *(words for words, _ in waiting)]), len(self.words)
        self.words, codes = _encoded(everything) if done < _HASHED_TOGETHER else _encoded_by_sorting(everything)
        for words, take_codes in waiting:
            take_codes(codes[done : done + len(words)])
            done += len(words)


def _encoded(words: Words) -> tuple[Words, np.ndarray]:
    """The distinct words in the order in which they first come, and the place of each word among them."""
    encoded = words.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def _encoded_by_sorting(words: Words) -> tuple[Words, np.ndarray]:
    """The same, for so many distinct words that a hash table would outgrow the processor's cache."""
    places = np.arange(len(words), dtype=np.int32)
    firsts = _first_equal(_rough_hashes(words))
    repeats = np.flatnonzero(firsts != places)
    others = repeats[mask(pc.not_equal(words.take(repeats), words.take(firsts[repeats])))]  # whose hashes collide
    _, codes = _encoded(words.take(others))
    firsts[others] = others[np.diff(np.maximum.accumulate(codes), prepend=np.int32(-1)) > 0][codes]
    is_first = firsts == places
    return words.filter(is_first), (is_first.cumsum(dtype=np.int32) - 1)[firsts]


def _rough_hashes(words: Words) -> np.ndarray:
    """Of the first and the last eight bytes of each word."""
    offsets, text = to_arrays(words).values()
    keys, long = _prefixes(words), np.flatnonzero(np.diff(offsets) > 8)
    if len(long):
        keys[long] ^= np.ndarray(len(text) - 7, "<u8", text, strides=(1,))[offsets[1:][long] - 8] * _MIX
    keys ^= keys >> 32
    keys *= _MIX
    return keys


def _first_equal(keys: np.ndarray) -> np.ndarray:
    """The first place with the same high bits as each key. Places go in the low bits, as argsort is much slower."""
    low = np.uint64((1 << len(keys).bit_length()) - 1)
    keys &= ~low
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    order, is_new = (keys & low).astype(np.int32), np.concatenate([[True], keys[1:] ^ keys[:-1] > low])
    firsts = np.empty(len(keys), np.int32)
    firsts[order] = order[is_new][is_new.cumsum(dtype=np.int32) - 1]
    return firsts

"""The config keys under `data`, with their types and defaults. docs/config.md describes them."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from trainkit.config.kinds import Bytes, Count, Fraction, Key, Natural, Spec, Target


def _encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("the name of an encoding, such as utf-8, cp1252 or shift_jis") from None
    return name


def _one_character(text: str) -> str:
    if len(text) != 1 or not text.isascii() or text.isspace():
        raise ValueError("one character")
    return text


Split = Spec | str | list[str] | Fraction | None
DType = Literal["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool", "str"]


@dataclass(frozen=True)
class FieldConfig:
    key: Key | list[Key] | None = None
    category: bool | str = False  # a name is that of the field whose vocabulary it shares
    min_count: Count | None = None
    max_size: Count | None = None
    evict_after: Count | None = None
    vocabulary: str | None = None
    hash: Count | None = None
    dtype: DType | None = None
    shape: list[int] | None = None
    fill: int | float | Literal["mean"] | None = None
    standardize: bool | Literal["sample"] = False
    unpack: bool | None = None
    pad: bool = False
    steps: list[int] | None = None
    positive: bool | int | float | str | None = None
    may_differ: list[Literal["units", "coordinates"]] | None = None

    @property
    def is_category(self) -> bool:
        return bool(self.category or self.hash or self.vocabulary)

    @property
    def is_limited(self) -> bool:
        """Whether some ids of the training data may be left without a row."""
        return bool(self.min_count or self.max_size or self.evict_after)

    def keys(self, name: str) -> list[Key]:
        return self.key if isinstance(self.key, list) else [name if self.key is None else self.key]

    def owner(self, name: str) -> str:
        """The field whose vocabulary this one uses."""
        return self.category if isinstance(self.category, str) else name


@dataclass(frozen=True)
class CsvConfig:
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    header: bool | None = None
    encoding: Annotated[str, _encoding] | None = None
    quote: Annotated[str, _one_character] | None = '"'


@dataclass(frozen=True)
class WindowConfig:
    length: Count | None = None
    stride: Count = 1
    by: Key | None = None
    across_files: bool = False
    irregular: bool = False


@dataclass(frozen=True)
class ForegroundConfig:
    field: str | None = None
    share: Fraction = 0.5


@dataclass(frozen=True)
class PatchConfig:
    size: list[Count] | None = None
    per_sample: Count = 1
    fields: list[str] = field(default_factory=list)
    foreground: ForegroundConfig | None = None


@dataclass(frozen=True)
class DataConfig:
    train: Split = None
    val: Split = None
    test: Split = None
    fields: dict[str, FieldConfig] = field(default_factory=dict)
    layout: Literal["rows", "files"] = "rows"
    on_error: Literal["fail", "skip"] = "fail"
    batch_size: Count = 256
    shuffle: bool = True
    shuffle_buffer: Bytes = 512 * 2**20
    fraction: Fraction = 1.0
    reader: Target | None = None
    transform: Target | None = None
    collate: Target | None = None
    workers: Natural = 0
    locking: bool = True
    csv: CsvConfig = CsvConfig()
    cache: Literal[False] | str = "auto"
    cache_size: Literal["auto"] | Bytes = "auto"
    file_order: Literal["name", "natural"] | None = None
    augment: Target | None = None
    balance: Key | None = None
    window: WindowConfig = WindowConfig()
    patch: PatchConfig = PatchConfig()
    module: Target | None = None
    sharded: bool = False

    def keys_of(self, column: Key) -> list[Key]:
        """The columns that a setting names. A field's name stands for that field's columns."""
        return self.fields[str(column)].keys(str(column)) if str(column) in self.fields else [column]

"""The data section, made whole: ranges of fields are written out, and settings that clash are refused."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trainkit import limits
from trainkit.config.data_schema import DataConfig, FieldConfig, PatchConfig, WindowConfig
from trainkit.config.kinds import Key
from trainkit.errors import TrainkitError, suggest

RANGE = r"\{(\d+)\.\.(\d+)\}"
Fields = Mapping[str, FieldConfig]


@dataclass(frozen=True)
class Holdout:
    """A share of data.train: single samples at random, whole groups `by` a column, or the `last` ones.

    With `folds`, it is one of so many parts that do not overlap.
    """

    share: float
    by: Key | None = None
    last: bool = False
    folds: int | None = None
    fold: int = 0

    @classmethod
    def of(cls, value: Any, key: str) -> "Holdout | None":
        """Parse data.val or data.test. Returns None for a split that has data of its own."""
        if isinstance(value, float):
            return cls(value)
        if not isinstance(value, dict) or "_target_" in value:
            return None
        given = {name: each for name, each in value.items() if each is not None}
        if "folds" in given or "fold" in given:
            return cls._of_folds(given, key)
        share = given.get("fraction", given.get("last"))
        is_known = set(given) in ({"fraction"}, {"fraction", "by"}, {"last"})
        if not is_known or not isinstance(share, float) or not 0 < share < 1:
            raise TrainkitError(
                f"{key} is {value}. Give a _target_, or a share between 0 and 1 of data.train: "
                "{fraction: 0.2, by: patient} for whole groups, {last: 0.1} for its end, or {folds: 5, fold: 0}."
            )
        return cls(share, given.get("by"), "last" in given)

    @classmethod
    def _of_folds(cls, given: dict[str, Any], key: str) -> "Holdout":
        folds, fold = given.get("folds"), given.get("fold", 0)
        are_counts = type(folds) is int and type(fold) is int and folds >= 2 and 0 <= fold < folds
        if not folds or not are_counts:
            raise TrainkitError(
                f"{key} is {given}. Give two or more folds, and a fold that counts from 0, "
                f"as in {key}={{folds:5,fold:4,by:patient}}."
            )
        limits.require(folds, limits.FOLDS, f"{key}.folds", "Use fewer.")
        for name in given.keys() - {"folds", "fold", "by"}:
            if (name, given[name]) != ("fraction", 1 / folds):  # a recipe's share may say the same
                raise TrainkitError(f"{key} has folds, which say what is held out. Set {key}.{name}=null.")
        return cls(1 / folds, given.get("by"), folds=folds, fold=fold)

    def __str__(self) -> str:
        if self.folds:
            return f"{{folds:{self.folds},fold:{self.fold}{'' if self.by is None else f',by:{self.by}'}}}"
        if self.by is not None:
            return f"{{fraction:{self.share},by:{self.by}}}"
        return f"{{last:{self.share}}}" if self.last else str(self.share)


def completed(data: DataConfig) -> DataConfig:
    fields: dict[str, FieldConfig] = {}
    for pattern, config in data.fields.items():
        for name, each in _written_out(pattern, config).items():
            if name in fields:
                raise TrainkitError(f"data.fields.{name} is given twice, once in a range. Narrow the range.")
            fields[name] = each
        _limit_range(len(fields), "all ranges together")
    data = replace(data, fields={name: _with_shared_hash(name, fields) for name in fields})
    for name, each in data.fields.items():
        _check_field(f"data.fields.{name}", each, data.window)
    for name in ("val", "test"):
        Holdout.of(getattr(data, name), f"data.{name}")
    _check_sampling(data)
    return data


def _members(text: str) -> list[str]:
    """C{1..3} is C1, C2 and C3, and C{01..03} keeps its zeros."""
    found = re.search(RANGE, text)
    if not found:
        return [text]
    if int(found[1]) > int(found[2]):
        raise TrainkitError(f"data.fields: the range in {text} is empty. Put the lower number first.")
    numbers = range(int(found[1]), int(found[2]) + 1)
    _limit_range(numbers.stop - numbers.start, f"the range {text}")
    return [f"{text[: found.start()]}{number:0{len(found[1])}}{text[found.end() :]}" for number in numbers]


def _limit_range(count: int, where: str) -> None:
    fix = "Narrow it, or store so many values as one array."
    limits.require(count, limits.FIELDS_IN_A_RANGE, f"data.fields: the number of members in {where}", fix)


def _is_range(key: object) -> bool:
    return isinstance(key, str) and bool(re.search(RANGE, key))


def _keys(key: Key) -> list[Key]:
    if isinstance(key, int):
        return [key]
    return [int(each) if re.fullmatch(RANGE, key) else each for each in _members(key)]


def _written_out(pattern: str, config: FieldConfig) -> dict[str, FieldConfig]:
    names, key = _members(pattern), config.key
    if isinstance(key, list) or _is_range(key):
        key = []
        for item in config.keys(pattern):
            key += _keys(item)
            _limit_range(len(key), f"the keys of {pattern}")
    if not _is_range(pattern) or key is None:
        return dict.fromkeys(names, replace(config, key=key))
    keys: Any = range(key, key + len(names)) if isinstance(key, int) else key
    if isinstance(keys, str) or len(keys) != len(names):
        raise TrainkitError(
            f"data.fields.{pattern} is {len(names)} fields, but its key is {config.key}. "
            "Give the position of the first, or a range or list with a key for each."
        )
    return {name: replace(config, key=each) for name, each in zip(names, keys, strict=True)}


def _with_shared_hash(name: str, fields: Fields) -> FieldConfig:
    config, owner = fields[name], fields[name].owner(name)
    if owner == name:
        return config
    if owner not in fields or not fields[owner].is_category or fields[owner].owner(owner) != owner:
        owners = [each for each, other in fields.items() if other.is_category and other.owner(each) == each]
        raise TrainkitError(
            f"data.fields.{name}.category={owner} shares a vocabulary that does not exist. "
            f"{suggest(owner, owners, 'fields with one of their own')}"
        )
    for option in ("min_count", "max_size", "evict_after", "vocabulary", "hash"):
        if getattr(config, option) not in (None, getattr(fields[owner], option)):
            raise TrainkitError(f"data.fields.{name} shares the rows of {owner}. Move its {option} to that field.")
    return replace(config, hash=fields[owner].hash)


def _check_field(key: str, config: FieldConfig, window: WindowConfig) -> None:
    limits.require(config.hash or 0, limits.HASH_ROWS, f"{key}.hash, the number of rows,", "Lower it.")
    _limit_numbers(config.shape, f"{key}.shape")
    if config.evict_after and (config.hash or config.vocabulary):
        kind = "hash, which keeps no ids" if config.hash else "a vocabulary file, which says what ids have a row"
        raise TrainkitError(f"{key}.evict_after cannot drop ids, since the field has {kind}. Remove one of the two.")
    counted = config.is_limited
    if sum(map(bool, (counted, config.vocabulary, config.hash))) > 1:
        raise TrainkitError(
            f"{key} can count its ids (min_count, max_size), list them (vocabulary) or hash them, but only one of "
            "these. Remove the others."
        )
    if counted and not config.category:
        raise TrainkitError(
            f"{key} has min_count, max_size or evict_after, which limit a vocabulary. Add category: true."
        )
    if config.unpack and config.is_category:
        raise TrainkitError(f"{key} is a category, so it has no numbers to unpack. Remove one of the two.")
    if config.fill == "mean" and not config.standardize:
        raise TrainkitError(f"{key}.fill=mean takes the mean that standardize finds. Set that too, or give a number.")
    if config.positive is not None and (not config.is_category or config.hash or isinstance(config.category, str)):
        raise TrainkitError(f"{key}.positive chooses between the field's own two labels. Set category: true for it.")
    if config.steps is None:
        return
    if not window.length:
        raise TrainkitError(f"{key}.steps is a part of each window, but there are none. Set data.window.length.")
    if len(config.steps) != 2 or not 0 <= config.steps[0] < config.steps[1] <= window.length:
        raise TrainkitError(
            f"{key}.steps is {config.steps}. Give a start and a later stop, from 0 to the window's {window.length}."
        )


def _limit_numbers(shape: list[int] | None, key: str) -> None:
    count = math.prod(max(1, abs(side)) for side in shape or ())
    limits.require(count, limits.SAMPLE_NUMBERS, f"The count of numbers in {key}={shape}", "Make it smaller.")


def _check_sampling(data: DataConfig) -> None:
    _limit_numbers(data.patch.size, "data.patch.size")
    limits.require(data.patch.per_sample, limits.PATCHES_PER_SAMPLE, "data.patch.per_sample", "Lower it.")
    limits.require(data.window.length or 0, limits.WINDOW_ROWS, "data.window.length", "Shorten the window.")
    if data.window != WindowConfig() and not data.window.length:
        raise TrainkitError("data.window has no length. Set data.window.length to the rows in a sample.")
    if data.patch != PatchConfig() and not data.patch.size:
        raise TrainkitError("data.patch has no size. Set data.patch.size, as in [64,64,64].")
    if data.patch.foreground and not data.patch.foreground.field:
        raise TrainkitError("data.patch.foreground has no field. Name the mask, as in {field: mask, share: 0.5}.")
    if data.window.length and data.patch.size:
        raise TrainkitError("data.window and data.patch both say what a sample is. Remove one.")
    if data.window.length and data.layout == "files":
        raise TrainkitError("data.window slides over the rows of each file. Set data.layout=rows.")
    if data.balance is not None and not data.shuffle:
        raise TrainkitError("data.balance draws samples at random, so it needs data.shuffle=true. Change one of them.")

"""Module paths and globs. The model itself has the path ''."""

from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase

from trainkit.errors import TrainkitError, suggest


def is_glob(pattern: str) -> bool:
    return any(mark in pattern for mark in "*?[")


def matches(pattern: str, path: str) -> bool:
    """`*` and `?` stay within one segment of the path."""
    if not is_glob(pattern) or not path:
        return pattern == path
    wanted, segments = pattern.split("."), path.split(".")
    return len(wanted) == len(segments) and all(map(fnmatchcase, segments, wanted))


def within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def lineage(path: str) -> Iterator[str]:
    """The path, then each ancestor up to the model."""
    while path:
        yield path
        path = parent(path)
    yield ""


def label(path: str) -> str:
    return path or "the model"


def select(pattern: str, paths: Collection[str], key: str) -> list[str]:
    """The paths that a pattern names. One that names nothing is a mistake."""
    found = [path for path in paths if matches(pattern, path)]
    if not found:
        raise TrainkitError(
            f"{key}: the model has no module {pattern}. {suggest(pattern, filter(None, paths), 'paths')}"
        )
    return found


def select_all(patterns: Iterable[str], paths: Collection[str], key: str) -> list[str]:
    return list(dict.fromkeys(path for pattern in patterns for path in select(pattern, paths, key)))


def nearest_match(path: str, patterns: Collection[str]) -> list[str]:
    """The patterns that decide for a path: the deepest that match, and a literal before globs."""
    for ancestor in lineage(path):
        if found := [pattern for pattern in patterns if matches(pattern, ancestor)]:
            return [ancestor] if ancestor in found else found
    return []

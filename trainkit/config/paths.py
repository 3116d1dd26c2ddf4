"""Module paths, and the patterns that name them. The model itself has the path ''."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from trainkit.errors import TrainkitError, suggest

Named = Mapping[str, object]  # modules, and perhaps parameters, by path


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


class Tree:
    """Paths as a tree, for finding descendants and the matches of patterns."""

    def __init__(self, named: Named) -> None:
        self.named = named
        self.children: dict[str, list[str]] = defaultdict(list)
        for path in filter(None, named):
            self.children[parent(path)].append(path)

    def subtree(self, path: str) -> list[str]:
        return [path, *(each for child in self.children[path] for each in self.subtree(child))]

    def select(self, pattern: str, key: str) -> list[str]:
        """The paths that a pattern names. One that names nothing is a mistake."""
        found = [""]
        for segment in pattern.split(".") if pattern else ():
            found = list(dict.fromkeys(each for path in found for each in self._step(path, segment)))
        if not found:
            hint = suggest(pattern, filter(None, self.named), "paths")
            raise TrainkitError(f"{key}: the model has no module {pattern}. {hint}")
        return found

    def select_all(self, patterns: Iterable[str], key: str) -> list[str]:
        return list(dict.fromkeys(path for pattern in patterns for path in self.select(pattern, key)))

    def deciding(self, patterns: Iterable[str], key: str) -> dict[str, tuple[str, list[str]]]:
        """For each path under a match: the deepest match, and its patterns. An exact path beats the other patterns."""
        matched: dict[str, list[str]] = defaultdict(list)
        for pattern in patterns:
            for path in self.select(pattern, f"{key}.{pattern}"):
                matched[path].append(pattern)
        decided = {}
        for path in self.named:
            if (nearest := next((each for each in lineage(path) if each in matched), None)) is not None:
                decided[path] = nearest, [nearest] if nearest in matched[nearest] else matched[nearest]
        return decided

    def _step(self, path: str, segment: str) -> list[str]:
        if segment == "**":
            return self.subtree(path)
        if (child := f"{path}.{segment}".lstrip(".")) in self.named:
            return [child]
        children = self.children[path]
        if any(mark in segment for mark in "*?["):
            return [each for each in children if fnmatchcase(each.rpartition(".")[2], segment)]
        return [each for each in children if any(kind.__name__ == segment for kind in type(self.named[each]).__mro__)]

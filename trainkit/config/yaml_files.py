"""Reading YAML files, and refusing those that would take all memory or time."""

import functools
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkit import limits
from trainkit.addresses import Address
from trainkit.errors import TrainkitError, one_line

_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?(\.*)([\w.\[\]-]+)[},]")


def read_yaml(path: Path | Address) -> str:
    try:
        return (path.read_bytes() if isinstance(path, Path) else path.read()).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise TrainkitError(f"{path} is not UTF-8, from line {line} on. Save it as UTF-8.") from None


def load_yaml(path: Path | Address) -> tuple[Any, str]:
    """Returns a file's config and its text."""
    text = read_yaml(path)
    try:
        _check_size(text, path)
        return OmegaConf.create(text), text
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        reason = re.sub(r'in "<[a-z ]+>", ', "at ", one_line(error))
        raise TrainkitError(
            f"{path} is not valid YAML: {reason}. "
            "Indent with spaces, and put single quotes around globs and paths with backslashes."
        ) from None


def _check_size(text: str, path: Path | Address) -> None:
    """Count the values and levels that the file would have with its aliases written out, without doing so."""
    values, anchors = 0, dict[str, tuple[int, int]]()  # the values and levels of each
    open_nodes: list[list[Any]] = []  # for each: its anchor, the values before it, and the levels inside it
    for event in yaml.parse(text, yaml.SafeLoader):
        count, levels = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, values, 0])
            anchors[event.anchor or ""] = 0, limits.YAML_DEPTH + 1  # an alias inside itself never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, inside = open_nodes.pop()
            count, levels = 0, inside + 1
            anchors[anchor or ""] = values - before, levels
        elif isinstance(event, yaml.AliasEvent):
            count, levels = anchors.get(event.anchor or "", (1, 0))
        values += count
        if open_nodes:
            open_nodes[-1][2] = max(open_nodes[-1][2], levels)
        limits.require(len(open_nodes) + levels, limits.YAML_DEPTH, f"The nesting of {path}", "Flatten it.")
        limits.require(values, limits.YAML_VALUES, f"The number of values in {path}", "Use fewer aliases.")


def check_interpolations(settings: Any) -> None:
    """Refuse interpolations that refer to each other so often that resolving them would never end."""

    def at(path: tuple[str, ...]) -> Any:
        node = settings
        for name in path:
            node = _children(node).get(name)
        return node

    @functools.cache
    def size(path: tuple[str, ...]) -> int:
        node = at(path)
        if not isinstance(node, str):
            return 1 + sum(size((*path, name)) for name in _children(node))
        found = _REFERENCE.findall(node)
        return 1 + sum(size((*path[: -len(dots) or 0], *re.findall(r"[\w-]+", key))) for dots, key in found)

    fix = "Use fewer interpolations that refer to others."
    limits.require(size(()), limits.YAML_VALUES, "The number of values in the config, once it is resolved,", fix)


def _children(node: Any) -> dict[str, Any]:
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return {str(name): item for name, item in items}

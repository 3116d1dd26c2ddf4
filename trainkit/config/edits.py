"""How recipes and overrides change the settings, as plain dicts."""

import re
from collections.abc import Iterator
from typing import Any

from trainkit.config.data import RANGE
from trainkit.errors import TrainkitError

Settings = dict[str, Any]
REMOVE = object()
_BY_MODULE_PATH = ("placement", "offload", "param_groups")


def escape(override: str) -> str:
    """Hide what Hydra's grammar has no room for: a glob in a key, and a range of fields."""
    key, equals, value = override.partition("=")
    section, dot, path = key.partition(".")
    if key.lstrip("+~").startswith("data.fields") or key == "data":
        return re.sub(rf"""(["']?)(\w*{RANGE}\w*)\1""", lambda match: _hidden(match[2]), override)
    if section.lstrip("+~") not in _BY_MODULE_PATH or re.fullmatch(r"([A-Za-z_]\w*|\d)(\.([A-Za-z_]\w*|\d))*", path):
        return override
    return f"{section}{dot}{_hidden(path)}{equals}{value}" if path else override


def _hidden(text: str) -> str:
    return f"$_{text.encode().hex()}_"


def unescape(text: str) -> str:
    return re.sub(r"\$_((?:[0-9a-f]{2})+)_", lambda match: bytes.fromhex(match[1]).decode(), text)


def unescaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {unescaped(name): unescaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [unescaped(item) for item in value]
    return unescape(value) if isinstance(value, str) else value


def merge(settings: Settings, layer: Settings) -> None:
    """Lay a YAML file over the settings. A new `_target_` drops the old one's arguments."""
    for name, value in layer.items():
        old = settings.get(name)
        if isinstance(old, dict) and isinstance(value, dict) and not _retargets(old, value):
            merge(old, value)
        else:
            settings[name] = value


def _retargets(old: Settings, new: Settings) -> bool:
    return "_target_" in new and new["_target_"] != old.get("_target_")


def flat_placement(value: Any) -> Any:
    """One device is short for a whole map, and nested keys for dotted ones."""

    def entries(prefix: str, node: Any) -> Iterator[tuple[str, Any]]:
        for name, item in node.items():
            yield from (entries(f"{prefix}{name}.", item) if isinstance(item, dict) else [(f"{prefix}{name}", item)])

    return dict(entries("", value)) if isinstance(value, dict) else {"default": value or "auto"}


def apply(settings: Settings, edits: list[tuple[str, Any]]) -> None:
    """Apply overrides in order. A dotted key edits, and a mapping replaces."""
    edited: list[list[str]] = []
    for key, value in edits:
        path = _path(key, value)
        *parents, last = path
        node = settings
        for depth, name in enumerate(parents):
            node = _descend(node, name, parents[: depth + 1], key)
        slot = _slot(node, last, key)
        if last == "_target_" and node.get(last, value) != value:
            own = {other[len(parents)] for other in edited if other[:-1][: len(parents)] == parents}
            for inherited in set(node) - own:
                del node[inherited]
        if value is not REMOVE:
            node[slot] = flat_placement(value) if key == "placement" else value
        elif isinstance(node, list) or slot in node:
            del node[slot]
        else:
            raise TrainkitError(f"~{key}: there is no such key to remove. Leave the override out.")
        edited.append(path)


def _path(key: str, value: Any) -> list[str]:
    section, _, rest = key.partition(".")
    if section not in _BY_MODULE_PATH or not rest:
        return re.split(r"\.(?!\.?\d+\})", key)  # but not inside a range of fields
    if section != "param_groups" or isinstance(value, dict) or value in (None, REMOVE):
        return [section, rest]
    return [section, *rest.rsplit(".", 1)]  # a module path, then one optimizer argument


def _slot(node: Any, name: str, key: str) -> Any:
    if not isinstance(node, list):
        return name
    if not name.isdigit() or int(name) >= len(node):
        raise TrainkitError(f"{key}: that list has {len(node)} items. Use an index from 0, or give a whole list.")
    return int(name)


def _descend(node: Any, name: str, path: list[str], key: str) -> Any:
    slot = _slot(node, name, key)
    child = node[slot] if isinstance(node, list) else node.get(slot)
    if path[:-1] == ["data", "fields"] and not isinstance(child, dict | None):
        child = {"key": child}
    elif not isinstance(child, dict | list):
        child = {"_target_": child} if isinstance(child, str) and key.split(".")[0] != "data" else {}
    node[slot] = child
    return child

"""How settings differ from those that a checkpoint was trained with."""

from collections.abc import Mapping
from typing import Any


def changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A phrase for each value that differs, under its dotted key. A key that only one side has is not compared."""
    return [phrase for key in now if key in then for phrase in _changes(key, then[key], now[key])]


def _changes(key: str, then: Any, now: Any) -> list[str]:
    if isinstance(then, list) and isinstance(now, list) and any(isinstance(each, dict) for each in (*then, *now)):
        then, now = dict(enumerate(then)), dict(enumerate(now))
    if isinstance(then, dict) and isinstance(now, dict):
        return [each for name in then | now for each in _changes(f"{key}.{name}", then.get(name), now.get(name))]
    if repr(then) == repr(now) or then == now:  # NaN is not equal to itself
        return []
    return [f"{key} was {'unset' if then is None else then} and is {'unset' if now is None else now}"]

"""The kinds of value that config keys take."""

import re
from typing import Annotated, Any


def _positive(value: float) -> float:
    if not value > 0:
        raise ValueError("a number above 0")
    return value


def _not_negative(value: float) -> float:
    if not value >= 0:
        raise ValueError("a number of 0 or more")
    return value


def _fraction(value: float) -> float:
    if not 0 < value <= 1:
        raise ValueError("a fraction above 0 and at most 1")
    return value


def _below_one(value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError("a number of 0 or more, and below 1")
    return value


def _bytes(value: object) -> int:
    match = re.fullmatch(r"([\d.]+(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower())
    count = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not count:
        raise ValueError("a size in bytes, such as 500MB or 8GiB")
    return count


def seconds(duration: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*)\s*(s|sec|m|min|h)", duration.strip().lower())
    if not match or not float(match[1]):
        raise ValueError("a time, such as 90s, 15min or 2h")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2][0]]


def _duration(value: object) -> str:
    seconds(str(value))
    return str(value)


Duration = Annotated[str, Any, _duration]
Count = Annotated[int, _positive]
Natural = Annotated[int, _not_negative]
NotNegative = Annotated[float, _not_negative]
BelowOne = Annotated[float, _below_one]
Positive = Annotated[float, _positive]
Fraction = Annotated[float, _fraction]
Bytes = Annotated[int, Any, _bytes]  # Any: the check also converts
Spec = dict[str, Any]  # a _target_ and its arguments
Target = Spec | str  # a dotted name is short for {_target_: name}
Key = str | int

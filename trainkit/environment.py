"""Values that the config takes from `${oc.env:...}`. They may be passwords, so we write their names instead."""

import re
from collections.abc import Mapping

_SHORTEST = 8  # characters; a shorter value, such as "data", would be found inside other text by chance

taken: dict[str, str] = {}  # of the current job, by variable


def use(values: Mapping[str, str], but_in: str) -> None:
    """Hide these from now on. `but_in` is the run folder's path, which anyone who reads its files knows."""
    kept = {name: value for name, value in values.items() if value not in but_in}
    taken.clear()
    taken.update(kept)


def hidden(text: str) -> str:
    for name, value in sorted(taken.items(), key=lambda item: -len(item[1])) if taken else ():
        if len(value) >= _SHORTEST or (text == value and not value.isdigit()):
            text = text.replace(value, f"${{oc.env:{name}}}")
    return text


def revealed(text: str) -> str:
    """Undo `hidden`, with the values that the variables have in this job."""
    return re.sub(r"\$\{oc\.env:(\w+)\}", lambda match: taken.get(match[1], match[0]), text) if taken else text

"""Text that trainkit never writes down, and what it writes in its place."""

import json
import re
from collections.abc import Mapping
from urllib.parse import quote

_SHORTEST = 8  # characters; a shorter value, such as "data", would be found inside other text by chance
_SHORTEST_ALONE = 4
_CREDENTIALS = re.compile(r"(?<=://)[^\s/:@]+:\S+(?=@)|(?<=[?&])[\w-]*(sig|token|secret|key|cred)[\w-]*=[^\s&]+", re.I)

variables: dict[str, str] = {}  # that the job's config took with `${oc.env:...}`; they may be passwords
copies: dict[str, str] = {}  # the job's temporary local paths, each with the address that it stands for


def use(values: Mapping[str, str], but_in: str) -> None:
    """Hide these variables from now on. `but_in` is the run folder's path, which anyone who reads its files knows."""
    kept = {name: value for name, value in values.items() if value not in but_in}
    variables.clear()
    variables.update(kept)


def as_address(text: str) -> str:
    for path, address in copies.items():
        text = text.replace(path, address)
    return text


def hidden(text: str) -> str:
    text = as_address(text)
    for name, value in sorted(variables.items(), key=lambda item: -len(item[1])):
        if len(value) >= _SHORTEST or (text == value and len(value) >= _SHORTEST_ALONE and not value.isdigit()):
            for spelling in (
                value,
                repr(value)[1:-1],
                json.dumps(value)[1:-1],
                quote(value, safe=""),
                " ".join(value.split()),
            ):
                text = text.replace(spelling or value, f"${{oc.env:{name}}}")
    return text


def revealed(text: str) -> str:
    """Undo `hidden`, with the values that the variables have in this job."""
    return re.sub(r"\$\{oc\.env:(\w+)\}", lambda match: variables.get(match[1], match[0]), text) if variables else text


def without_credentials(text: str) -> str:
    """Star out the password or signature of each address in some text."""
    return _CREDENTIALS.sub("***", text) if "://" in text else text

"""The objects that an address stands for, chosen and sorted as files on a disk would be."""

import datetime
import itertools
import re
from typing import Any

from trainkit.addresses import Address
from trainkit.data.storage.interface import State
from trainkit.errors import TrainkitError

_TAGS = "ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "modify", "created"
_FOLDER_MARKS = "/", "_$folder$"  # empty objects that some tools write in place of a folder


def state_of(address: Address, details: dict[str, Any]) -> State:
    tag = next((details[name] for name in _TAGS if details.get(name)), None)
    if tag is None or details.get("size") is None:
        raise TrainkitError(
            f"{address.key}: the server of {address} tells no size, or neither a version nor a time, so a change to "
            "the file would go unnoticed. Copy it to a disk or a bucket."
        )
    return State(details["size"], str(tag.timestamp() if isinstance(tag, datetime.datetime) else tag).strip('"'))


def objects_under(folder: Address, prefix: str = "") -> dict[str, State]:
    """All objects below a folder whose names start with `prefix`, by their paths from it."""
    return {
        name: state_of(folder / name, details)
        for name, details in folder.files(prefix).items()
        if name and name.startswith(prefix) and not name.endswith(_FOLDER_MARKS)
    }


def split_glob(pattern: str) -> tuple[str, str, str]:
    """The folder before the first wildcard, the rest of the pattern, and the plain text with which that starts."""
    root, _, prefix = re.split(r"[*?[]", pattern)[0].rpartition("/")
    return root, pattern[len(root) + 1 :], prefix


def matching(names: list[str], pattern: str) -> list[str]:
    """The names that match a glob, or are in a folder that does. With no pattern, all that are not hidden."""
    from fsspec.utils import glob_translate

    steps = [step if step == "**" else re.sub(r"\*+", "*", step) for step in pattern.split("/") if step]
    steps = steps[:-1] if steps[-1:] == ["**"] else steps
    matches = re.compile(glob_translate("/".join(steps))).match
    found = []
    for name in names:
        own = name.split("/")
        match = next(filter(matches, itertools.accumulate(own, "{}/{}".format)), None) if steps else ""
        dots = sum(step.startswith(".") for step in own)
        if match is not None and dots <= sum(step.startswith(".") for step in steps):
            found.append((match, name))
    return [name for _, name in sorted(found)]

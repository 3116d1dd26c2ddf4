"""manifest.json: what a checkpoint consists of. docs/checkpoints.md describes the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import xxhash

from trainkit.checkpoint.blocks import Damaged, Record
from trainkit.errors import TrainkitError

FORMAT = 3
SHARED = "shared"
MANIFEST = "manifest.json"
WEIGHTS = "model.safetensors"
TENSORS = "state.safetensors"
STATE = "state.json"
ENCODING = "encoding.json"


class Rows(TypedDict):
    file: str
    rows: list[int]  # the first, and the one after the last
    shift: NotRequired[int]  # what to add to the file's ids; only `upgrade` sets it


class TableEntry(TypedDict):
    shape: list[int]
    optimizer: str
    steps: int
    state: list[str]
    whole: list[Rows]
    changed: list[Rows]


class Manifest(TypedDict):
    format: int
    step: int
    ties: dict[str, str]
    tables: dict[str, TableEntry]
    frozen: NotRequired[str]  # the file with the weights that model.safetensors lacks
    files: dict[str, Record]  # by their path from the checkpoint's folder


def name_of(step: int) -> str:
    return f"step-{step:08d}"


def outside(checkpoint: str, file: str) -> str:
    """The path of one of a checkpoint's files, as its neighbours name it."""
    return file if file.startswith("../") else f"../{checkpoint}/{file}"


def _checksum(manifest: Mapping[str, Any]) -> str:
    contents = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(contents, sort_keys=True).encode())


def as_bytes(manifest: Manifest) -> bytes:
    return json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1).encode()


def read(path: Path) -> Manifest:
    try:
        return parse(path.read_bytes(), str(path))
    except OSError:
        raise Damaged(path, "is missing") from None


def parse(contents: bytes, path: str) -> Manifest:
    try:
        manifest = json.loads(contents)
        version = int(manifest["format"])
    except (ValueError, KeyError, TypeError):
        raise Damaged(path, "is truncated or damaged") from None
    if manifest.get("checksum") != _checksum(manifest):
        newer = f", or it is of format {version}, newer than this trainkit reads" * (version > FORMAT)
        raise Damaged(path, f"is damaged: its checksum does not match{newer}")
    if version > FORMAT:
        raise TrainkitError(
            f"{path} is of checkpoint format {version}, newer than format {FORMAT}, which this trainkit reads. "
            "Upgrade it."
        )
    return manifest


def needs(manifest: Manifest) -> set[str]:
    """The neighbours that hold some of its files, and the shared files, by their paths from checkpoints/."""
    outside = (Path(name).relative_to("..") for name in manifest["files"] if name.startswith("../"))
    return {str(path if path.parts[0] == SHARED else path.parent) for path in outside}

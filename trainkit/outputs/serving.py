"""What `export` writes beside the weights: all that turns a raw row into the model's input."""

import json
import logging
import re
from pathlib import Path
from typing import Any, TextIO

from trainkit.base.files import replacing, write_json
from trainkit.checkpoint.manifest import ENCODING
from trainkit.checkpoint.reader import Checkpoint
from trainkit.data.encoding import Encoding
from trainkit.errors import listing

log = logging.getLogger(__name__)

_AT_ONCE = 1 << 16  # ids
_HASH = "xxh3_64(utf8(id)) % rows, with seed 0, after an id such as 7.0 has become 7"


def beside(weights: Path) -> Path:
    return weights.with_suffix(".inputs.json")


def write(checkpoint: Checkpoint, vocabularies: Path, inputs: Path) -> None:
    saved = checkpoint.json(ENCODING)
    encoding = Encoding.from_json(saved, checkpoint.arrays)
    if any(saved.values()) or vocabularies.exists():
        with replacing(vocabularies) as aside, open(aside, "w") as file:
            _write_encoding(encoding, file)
        log.info(f"Wrote {vocabularies}: the vocabularies and statistics of its fields.")
    if pointed := [name for name, each in encoding.vocabularies.items() if each.has_floats()]:
        log.warning(
            f"The vocabulary of {listing(pointed)} has integers that were saved as floats, such as 7.0 for 7. In "
            "serving, look up an id that is missing in its other spelling too, as trainkit does."
        )
    if any(saved.values()) or inputs.exists():
        write_json(inputs, _inputs(checkpoint, encoding))
        log.info(f"Wrote {inputs}: how each field is made from a row.")


def _write_encoding(encoding: Encoding, file: TextIO) -> None:
    """Write the encoding as JSON, a slice of ids at a time, so that they never all become Python strings."""
    large: list[Any] = []

    def mark(vocabulary: object, _: object) -> str:
        large.append(vocabulary)
        return f"\0{id(large)}"

    first, *rest = re.split(rf'"\\u0000{id(large)}"', json.dumps(encoding.to_json(mark), indent=2))
    file.write(first)
    for vocabulary, text in zip(large, rest, strict=True):
        for start in range(0, len(vocabulary.words), _AT_ONCE):
            file.write(
                (", " if start else "[") + json.dumps(vocabulary.words[start : start + _AT_ONCE].to_pylist())[1:-1]
            )
        file.write("]" + text)
    file.write("\n")


def _inputs(checkpoint: Checkpoint, encoding: Encoding) -> dict[str, Any]:
    config, batches = checkpoint.config(), checkpoint.state.get("fields", {})
    data, fields = config["data"], {}
    for name in data["fields"] or batches or [*encoding.coders, *encoding.widths]:
        settings = data["fields"].get(name, {})
        field = {"key": name if settings.get("key") is None else settings["key"], **batches.get(name, {})}
        field |= {key: settings[key] for key in ("fill", "steps") if settings.get(key) is not None}
        field |= {"unpack": True} if settings.get("unpack") else {}
        field |= encoding.statistics.get(name, {})
        if coder := encoding.coders.get(name):
            field |= {"rows": len(coder), "padding": coder.padding}
            field |= (
                {"vocabulary": name, "unseen": len(coder) - 1} if name in encoding.vocabularies else {"hash": _HASH}
            )
        fields[name] = field
    task = {key: config["task"].get(key) for key in ("inputs", "target", "sample_weight", "output")}
    return {
        "fields": fields,
        **task,
        **{key: data.get(key) for key in ("csv", "window", "patch", "collate", "transform")},
    }

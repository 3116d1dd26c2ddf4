"""What `export` writes beside the weights: all that turns a raw row into the model's input."""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainkit.base.files import json_bytes
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.weights import encoding_beside, inputs_beside
from trainkit.data.encoding import Encoding

log = logging.getLogger(__name__)

Writers = dict[Path, Callable[[Path], object]]
_AT_ONCE = 1 << 16  # ids
_HASH = "xxh3_64(utf8(id)) % rows, with seed 0, after an id such as 7.0 has become 7"


def files(checkpoint: Checkpoint, encoding: Encoding, weights: Path) -> Writers:
    """The files to put beside the weights, each with its writer. Those of an earlier export are always replaced."""
    _warn_of_two_spellings(encoding)
    writers: Writers = {
        encoding_beside(weights): lambda path: _write_encoding(replace(encoding, histories={}, untrained=[]), path),
        inputs_beside(weights): lambda path: path.write_bytes(json_bytes(_inputs(checkpoint, encoding))),
    }
    has_fields = bool(encoding.coders or encoding.widths or encoding.statistics or encoding.floats)
    return {path: write for path, write in writers.items() if has_fields or path.exists()}


def _warn_of_two_spellings(encoding: Encoding) -> None:
    for name, vocabulary in () if encoding.rules.merges_spellings else encoding.vocabularies.items():
        from trainkit.data.ids.words import as_integers

        if len(as_integers(vocabulary.words).unique()) < vocabulary.unseen:
            log.warning(
                f"These weights are from an earlier release, and {name} has one row for an id such as 7 and another "
                "for 7.0. To serve them, look an id up as it is written, and only then in its other spelling."
            )


def _write_encoding(encoding: Encoding, path: Path) -> None:
    """Write the encoding as JSON, a slice of ids at a time, so that they never all become Python strings."""
    large: list[Any] = []

    def mark(vocabulary: object, _: object) -> str:
        large.append(vocabulary)
        return f"\0{id(large)}"

    first, *rest = re.split(rf'"\\u0000{id(large)}"', json.dumps(encoding.to_json(mark), indent=2))
    with open(path, "w") as file:
        file.write(first)
        for vocabulary, text in zip(large, rest, strict=True):
            for start in range(0, len(vocabulary.words), _AT_ONCE):
                words = vocabulary.words[start : start + _AT_ONCE].to_pylist()
                file.write((", " if start else "[") + json.dumps(words)[1:-1])
            file.write("]" + text)
        file.write("\n")


def _inputs(checkpoint: Checkpoint, encoding: Encoding) -> dict[str, Any]:
    config, batches = checkpoint.config(), checkpoint.state["fields"]
    data, fields = config["data"], {}
    for name in data["fields"] or batches or [*encoding.coders, *encoding.widths]:
        settings = data["fields"].get(name, {})
        field = {"key": name if settings.get("key") is None else settings["key"], **batches.get(name, {})}
        field |= {key: settings[key] for key in ("fill", "steps") if settings.get(key) is not None}
        unpack = settings.get("unpack")
        field |= {"unpack": unpack} if unpack or (unpack is False and encoding.rules.decodes) else {}
        field |= {"standardize": "sample"} if settings.get("standardize") == "sample" else {}
        field |= {"units": units} if (units := encoding.facts.get(name, {}).get("units")) else {}
        if name in encoding.binary and len(encoding.coders.get(name, ())) == 3:
            field["positive"] = encoding.vocabularies[name].words[1].as_py()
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

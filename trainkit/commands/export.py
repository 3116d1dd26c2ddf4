"""`command=export`: a checkpoint's weights as one safetensors file, for the bare model in plain PyTorch."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from trainkit.assemble.context import Context
from trainkit.base.files import replacing_together
from trainkit.base.nested import leaves
from trainkit.checkpoint import blocks, tensorfile, weights
from trainkit.checkpoint.manifest import ENCODING
from trainkit.checkpoint.reader import Checkpoint
from trainkit.checkpoint.tensorfile import Stream
from trainkit.data.encoding import Encoding
from trainkit.errors import TrainkitError, listing
from trainkit.outputs import protection, serving
from trainkit.report.summary import Summary
from trainkit.tables.unseen import with_typical_row

log = logging.getLogger(__name__)
_LARGEST_SPARSE = 1 << 30  # elements; a sparse tensor up to this size is exported densely


def run(context: Context) -> Summary:
    checkpoint = context.weights
    if not isinstance(checkpoint, Checkpoint):
        raise TrainkitError(
            "command=export needs a checkpoint. Set checkpoint.load to a run folder or <run>/checkpoints/best."
        )
    export = context.config.export
    if export.since and export.format != "safetensors":
        raise TrainkitError(
            f"export.since writes changed rows, which export.format={export.format} has no place for. Remove one."
        )
    if export.since:
        output = _write_changes(context, checkpoint, export.since)
    else:
        output = (_write_safetensors if export.format == "safetensors" else _write_folder)(context, checkpoint)
    log.info(f"Wrote {output}: the weights of step {checkpoint.step}.")
    return {"steps": checkpoint.step, "output": str(output)}


def _write_folder(context: Context, checkpoint: Checkpoint) -> Path:
    from trainkit.outputs import pretrained  # which imports all that building a model takes

    return pretrained.write(context, checkpoint)


def _write_safetensors(context: Context, checkpoint: Checkpoint) -> Path:
    output = protection.output_of(context)
    if output.suffix != ".safetensors":
        raise TrainkitError(
            f"output={output}: export writes safetensors. Use output={output.with_suffix('.safetensors')}."
        )
    encoding = _encoding(checkpoint)
    writers = _writers(checkpoint, _streams(checkpoint, encoding), output) | serving.files(checkpoint, encoding, output)
    with replacing_together([protection.checked(path, context) for path in writers]) as asides:
        for write, aside in zip(writers.values(), asides, strict=True):
            write(aside)
    for path in list(writers)[1:]:
        log.info(f"Wrote {path}, which belongs with the weights.")
    return output


def _write_changes(context: Context, checkpoint: Checkpoint, since: str) -> Path:
    from trainkit.outputs.changes import Changes  # which imports Arrow

    output, encoding = protection.empty_folder(context), _encoding(checkpoint)
    changes, streams = Changes(since, checkpoint, encoding), _streams(checkpoint, encoding)
    with replacing_together([output], are_folders=True) as (aside,):
        dense = aside / "model.safetensors"
        others = {name: each for name, each in streams.items() if name not in changes.tables}
        writers = _writers(checkpoint, others, dense) | serving.files(checkpoint, encoding, dense)
        if not changes.need_vocabularies():
            writers.pop(weights.encoding_beside(dense), None)
        for path, write in writers.items():
            write(path)
        changes.write(aside, streams)
    return output


def _encoding(checkpoint: Checkpoint) -> Encoding:
    """As it was saved. The context's also has what this command's config says."""
    return Encoding.from_json(checkpoint.json(ENCODING), checkpoint.arrays)


def _streams(checkpoint: Checkpoint, encoding: Encoding) -> dict[str, Stream]:
    """Tied weights are written under each of their names, for a strict load."""
    streams = {name: checkpoint.stream(name) for name in checkpoint.shapes}
    for name in streams.keys() & encoding.untrained:
        streams[name] = replace(
            streams[name], slices=with_typical_row(streams[name].slices, encoding.trained_rows(name))
        )
    return streams


def _writers(checkpoint: Checkpoint, streams: Mapping[str, Stream], output: Path) -> serving.Writers:
    """For the file of tensors, and for the state dict's plain values beside it."""
    extra = checkpoint.extra_state()
    sparse = {name: each for name, each in extra.items() if isinstance(each, Tensor) and each.numel() < _LARGEST_SPARSE}
    plain = {name: each for name, each in extra.items() if name not in sparse}
    if left_out := [name for name, each in plain.items() if not _is_json(each)]:
        raise TrainkitError(
            f"command=export: safetensors holds only dense tensors, so the file would lack {listing(left_out)}. "
            "Load the run itself with checkpoint.weights, or keep that state in buffers."
        )
    writers: serving.Writers = {
        output: lambda path: blocks.write(path, tensorfile.buffers({**streams, **sparse}).pieces)
    }
    if plain or weights.extra_beside(output).exists():
        writers[weights.extra_beside(output)] = lambda path: path.write_text(json.dumps(plain, indent=2))
    return writers


def _is_json(value: object) -> bool:
    return all(isinstance(leaf, str | int | float | None) for leaf in leaves(value))

"""`command=export`: a checkpoint's weights as one safetensors file, for the bare model in plain PyTorch."""

import json
import logging
from pathlib import Path

from torch import Tensor

from trainkit.assemble.context import Context
from trainkit.base.files import replacing_together
from trainkit.base.nested import leaves
from trainkit.checkpoint import blocks, tensorfile, weights
from trainkit.checkpoint.reader import Checkpoint
from trainkit.errors import TrainkitError, listing
from trainkit.outputs import protection, serving
from trainkit.report.summary import Summary

log = logging.getLogger(__name__)
_LARGEST_SPARSE = 1 << 30  # elements; a sparse tensor up to this size is exported densely


def run(context: Context) -> Summary:
    checkpoint = context.weights
    if not isinstance(checkpoint, Checkpoint):
        raise TrainkitError(
            "command=export needs a checkpoint. Set checkpoint.load to a run folder or <run>/checkpoints/best."
        )
    is_plain = context.config.export.format == "safetensors"
    output = _write_safetensors(context, checkpoint) if is_plain else _write_folder(context, checkpoint)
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
    extra = checkpoint.extra_state()
    sparse = {name: each for name, each in extra.items() if isinstance(each, Tensor) and each.numel() < _LARGEST_SPARSE}
    plain = {name: each for name, each in extra.items() if name not in sparse}
    if left_out := [name for name, each in plain.items() if not _is_json(each)]:
        raise TrainkitError(
            f"command=export: safetensors holds only dense tensors, so the file would lack {listing(left_out)}. "
            "Load the run itself with checkpoint.weights, or keep that state in buffers."
        )
    # Tied weights are written under each of their names, for a strict load.
    tensors = {name: checkpoint.stream(name) for name in checkpoint.shapes} | sparse
    writers = {output: lambda path: blocks.write(path, tensorfile.buffers(tensors).pieces)} | serving.files(
        checkpoint, output
    )
    if plain or weights.extra_beside(output).exists():
        writers[weights.extra_beside(output)] = lambda path: path.write_text(json.dumps(plain, indent=2))
    with replacing_together([protection.checked(path, context) for path in writers]) as asides:
        for write, aside in zip(writers.values(), asides, strict=True):
            write(aside)
    for path in list(writers)[1:]:
        log.info(f"Wrote {path}, which belongs with the weights.")
    return output


def _is_json(value: object) -> bool:
    return all(isinstance(leaf, str | int | float | None) for leaf in leaves(value))

"""`command=export`: a checkpoint's weights as one safetensors file, for the bare model in plain PyTorch."""

import logging
from pathlib import Path

from torch import Tensor

from trainkit.assemble.context import Context
from trainkit.base.files import replacing
from trainkit.checkpoint import tensorfile, weights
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
    beside = [protection.checked(each, context) for each in (weights.encoding_beside(output), serving.beside(output))]
    extra = checkpoint.extra_state()
    sparse = {
        name: extra.pop(name)
        for name in list(extra)
        if isinstance(extra[name], Tensor) and extra[name].numel() < _LARGEST_SPARSE
    }
    if extra:
        log.warning(
            f"safetensors holds only dense tensors, so {listing(extra)} cannot be exported. Load with strict=False."
        )
    with replacing(output) as aside:  # tied weights are written under each of their names, for a strict load
        tensorfile.write(aside, {name: checkpoint.stream(name) for name in checkpoint.shapes} | sparse)
    serving.write(checkpoint, *beside)
    return output

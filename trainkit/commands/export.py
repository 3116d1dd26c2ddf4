"""`command=export`: a checkpoint's weights as one safetensors file, for the bare model in plain PyTorch."""

import logging
from pathlib import Path

from torch import Tensor

from trainkit.assemble.context import Context
from trainkit.base.files import replacing, write_json
from trainkit.checkpoint import tensorfile, weights
from trainkit.checkpoint.manifest import ENCODING
from trainkit.checkpoint.reader import Checkpoint
from trainkit.errors import TrainkitError, listing
from trainkit.report.summary import Summary

log = logging.getLogger(__name__)
_LARGEST_SPARSE = 1 << 30  # elements; a sparse tensor up to this size is exported densely


def run(context: Context) -> Summary:
    checkpoint, output = context.weights, Path(str(context.config.output))
    if not isinstance(checkpoint, Checkpoint):
        raise TrainkitError(
            "command=export needs a checkpoint. Set checkpoint.load to a run folder or <run>/checkpoints/best."
        )
    if output.suffix != ".safetensors":
        raise TrainkitError(
            f"output={output}: export writes safetensors. Use output={output.with_suffix('.safetensors')}."
        )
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
    log.info(f"Wrote {output}: the weights of step {checkpoint.step}.")
    encoding, beside = checkpoint.json(ENCODING), weights.encoding_beside(output)
    if any(encoding.values()) or beside.exists():
        write_json(beside, encoding)
        log.info(f"Wrote {beside}: the vocabularies and statistics of its fields.")
    return {"steps": checkpoint.step, "output": str(output)}

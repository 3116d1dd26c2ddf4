"""`command=export`: a checkpoint's weights as one safetensors file, for the bare model in plain PyTorch."""

import logging
from pathlib import Path
from typing import Any

from trainkit.base.files import replacing, write_json
from trainkit.build.session import Session
from trainkit.checkpoint import tensorfile, weights
from trainkit.checkpoint.reader import ENCODING, Checkpoint
from trainkit.errors import TrainkitError, listing

log = logging.getLogger(__name__)


def run(session: Session) -> dict[str, Any]:
    checkpoint, output = session.weights, Path(str(session.config.output))
    if not isinstance(checkpoint, Checkpoint):
        raise TrainkitError(
            "command=export needs a checkpoint. Set checkpoint.load to a run folder or <run>/checkpoints/best."
        )
    if output.suffix != ".safetensors":
        raise TrainkitError(
            f"output={output}: export writes safetensors. Use output={output.with_suffix('.safetensors')}."
        )
    if extra := checkpoint.extra_state():
        log.warning(f"safetensors holds only tensors, so {listing(extra)} cannot be exported. Load with strict=False.")
    with replacing(output) as aside:  # tied weights are written under each of their names, for a strict load
        tensorfile.write(aside, {name: checkpoint.stream(name) for name in checkpoint.shapes})
    log.info(f"Wrote {output}: the weights of step {checkpoint.step}.")
    encoding, beside = checkpoint.json(ENCODING), weights.encoding_beside(output)
    if any(encoding.values()) or beside.exists():
        write_json(beside, encoding)
        log.info(f"Wrote {beside}: the vocabularies and statistics of its fields.")
    return {"steps": checkpoint.step, "output": str(output)}

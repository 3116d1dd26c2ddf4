"""A peft adapter's folder, as weights to start from."""

import json
import logging
from pathlib import Path
from typing import Any

from torch import nn

from trainkit.config.changes import changes
from trainkit.errors import TrainkitError, listing, one_line

log = logging.getLogger(__name__)
CONFIG = "adapter_config.json"
_MEANING = "peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"


def outermost(model: nn.Module, attribute: str) -> dict[str, Any]:
    """By path, the modules that have this attribute and are inside no other that does."""
    found: dict[str, Any] = {}
    for path, module in model.named_modules():
        if hasattr(module, attribute) and not any(not each or path.startswith(f"{each}.") for each in found):
            found[path] = module
    return found


def load_adapter(model: nn.Module, path: Path, tensors: dict[str, Any]) -> None:
    """Load a peft adapter from its file of weights."""
    holders, where = list(outermost(model, "peft_config").values()), f"checkpoint.weights: {path.parent}"
    if len(holders) != 1:
        raise TrainkitError(
            f"{where} is a peft adapter, but the model has {len(holders)} parts with adapters. "
            "Give it one, as recipe=lora does."
        )
    import peft

    try:
        theirs = json.loads(path.with_name(CONFIG).read_bytes())
    except ValueError as error:
        raise TrainkitError(f"{where} has a damaged {CONFIG} ({one_line(error)}). Export it again.") from None
    ours = holders[0].peft_config["default"].to_dict()
    if changed := changes(theirs, {key: ours[key] for key in _MEANING if key in ours}):
        raise TrainkitError(
            f"{where} is another kind of adapter ({listing(changed)}). Build the model with its values; in the lora "
            "recipe, they go under transforms.0."
        )
    expected = peft.get_peft_model_state_dict(holders[0], save_embedding_layers=False)
    misfits = [name for name in tensors.keys() & expected.keys() if tensors[name].shape != expected[name].shape]
    if misfits := misfits or peft.set_peft_model_state_dict(holders[0], dict(tensors)).unexpected_keys:
        raise TrainkitError(
            f"{where} has weights that this model has no place for: {listing(sorted(misfits), 3)}. "
            f"Use its base model, {theirs.get('base_model_name_or_path')}, and its target_modules, "
            f"{theirs.get('target_modules')}."
        )
    if missing := sorted(expected.keys() - tensors.keys()):
        log.warning(f"{where} lacks {listing(missing, 3)}, which keep their initial values.")

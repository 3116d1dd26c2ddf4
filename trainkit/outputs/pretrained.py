"""`export.format=pretrained` and `adapter`: folders that transformers and peft load by themselves."""

import logging
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkit.assemble.context import Context
from trainkit.assemble.model import build_model, changed_settings
from trainkit.base.files import explaining
from trainkit.checkpoint import weights
from trainkit.checkpoint.adapters import outermost
from trainkit.checkpoint.reader import Checkpoint
from trainkit.errors import TrainkitError, listing, one_line
from trainkit.outputs import protection
from trainkit.tables import setup

log = logging.getLogger(__name__)


def write(context: Context, checkpoint: Checkpoint) -> Path:
    """Unlike a plain export, this builds the model, since its own code writes the folder."""
    config, output = context.config, Path(str(context.config.output)).expanduser().resolve()
    protection.check_outside_runs(output)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise TrainkitError(f"output={config.output} exists, and would be overwritten. Give a new or empty folder.")
    if config.model is None and "model" not in context.given:
        raise TrainkitError(
            f"export.format={config.export.format} needs the model's config. Use from_run=<run folder>."
        )
    if changes := changed_settings(context, "transforms"):
        raise TrainkitError(
            f"The folder would describe another model than was trained: {listing(changes, 4)}. "
            "Use from_run=<run folder>, which takes the run's own settings."
        )
    built = build_model(context, context.given.get("model"))
    part = _part(built.model, config.export.format)
    setup.make_rows(built.tables, config.tables.init_scale, config.seed, context.world, fill=False)
    weights.load(built.model, checkpoint, {}, strict=True)
    if config.export.format == "pretrained":
        part = part.merge_and_unload() if hasattr(part, "peft_config") else part
        _require_stock(part)
    else:
        _warn_of_trained_base(part)
    aside = output.with_name(f".{output.name}.{os.getpid()}.partial")
    with explaining(output):
        try:
            part.save_pretrained(aside)
            _copy_tokenizer(part, aside)
            aside.replace(output)
        finally:
            shutil.rmtree(aside, ignore_errors=True)
    return output


def _part(model: nn.Module, kind: str) -> Any:
    found = outermost(model, "save_pretrained" if kind == "pretrained" else "peft_config")
    if len(found) != 1:
        raise TrainkitError(
            f"export.format={kind} needs one {'Hugging Face' if kind == 'pretrained' else 'peft'} model, and "
            f"{type(model).__name__} holds {len(found)}. Use export.format=safetensors."
        )
    (path, part), inside = *found.items(), {each for part in found.values() for each in part.parameters()}
    if outside := [name for name, each in model.named_parameters() if each not in inside]:
        log.warning(f"The folder holds {path} alone, without {listing(outside, 4)}. export.format=safetensors has all.")
    return part


def _require_stock(model: Any) -> None:
    """Refuse a model after surgery: transformers would load it with random weights in place of the changed ones."""
    if not hasattr(model, "config"):
        return
    with torch.device("meta"):
        stock = type(model)(model.config)
    ours, theirs = ({(name, tuple(t.shape)) for name, t in each.state_dict().items()} for each in (model, stock))
    if changed := sorted({name for name, _ in ours ^ theirs}):
        raise TrainkitError(
            f"export.format=pretrained: the model is no longer a stock {type(model).__name__} ({listing(changed, 3)}), "
            "so transformers could not load it. Use export.format=safetensors, and repeat the surgery before loading."
        )


def _warn_of_trained_base(model: Any) -> None:
    import peft

    saved = sum(each.numel() for each in peft.get_peft_model_state_dict(model).values())
    if sum(each.numel() for each in model.parameters() if each.requires_grad) > saved:
        log.warning("Weights outside the adapter were trained too, and it lacks them. Use export.format=pretrained.")


def _copy_tokenizer(model: Any, folder: Path) -> None:
    if not (name := getattr(getattr(model, "config", None), "name_or_path", None)):
        return
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, KeyError, TypeError) as error:
        log.info(f"The folder has no tokenizer, since {name} gave none: {one_line(error)[:200]}")
        return
    tokenizer.save_pretrained(folder)

"""`export.format=pretrained` and `adapter`: folders that transformers and peft load by themselves."""

import collections
import contextlib
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.assemble.context import Context
from trainkit.assemble.model import build_model, changed_settings
from trainkit.base.files import replacing_together
from trainkit.base.nested import tensors
from trainkit.checkpoint import weights
from trainkit.checkpoint.adapters import outermost
from trainkit.checkpoint.reader import Checkpoint
from trainkit.errors import TrainkitError, listing, one_line
from trainkit.outputs import protection
from trainkit.sharding.deferred import leave_mapping
from trainkit.sharding.scratch import Scratch
from trainkit.tables import setup
from trainkit.tables.unseen import UnseenRows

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
    is_large = bool(config.parallel.shard) and "model" not in context.given
    with Scratch(context.folder).building() if is_large else contextlib.nullcontext():
        _write(context, checkpoint, output, is_large)
    return output


def _write(context: Context, checkpoint: Checkpoint, output: Path, is_large: bool) -> None:
    config, built = context.config, build_model(context, context.given.get("model"))
    for parameter in built.model.parameters() if is_large else ():
        leave_mapping(parameter)  # for the scratch file, since what is loaded into a pretrained file's pages stays
    path, part = _part(built.model, config.export.format)
    setup.make_rows(built.tables, config.tables.init_scale, config.seed, context.world, fill=False)
    if lacking := _trained_outside(built.model, _exported(part, config.export.format), checkpoint):
        other = "safetensors" if path or config.export.format == "pretrained" else "pretrained"
        raise TrainkitError(
            f"export.format={config.export.format}: the folder would lack {listing(lacking, 4)}, which the run has "
            f"trained or loaded. Use export.format={other}."
        )
    weights.load(built.model, checkpoint, {}, strict=True)
    UnseenRows(context.splits.encoding, built.model, [], context.world).make_typical()
    if config.export.format == "pretrained":
        part = _merged(part) if hasattr(part, "peft_config") else part
        _require_stock(part)
    with replacing_together([output], are_folders=True) as (aside,):
        part.save_pretrained(aside)
        _copy_tokenizer(part, aside)


def _part(model: nn.Module, kind: str) -> tuple[str, Any]:
    found = outermost(model, "save_pretrained" if kind == "pretrained" else "peft_config")
    if len(found) != 1:
        raise TrainkitError(
            f"export.format={kind} needs one {'Hugging Face' if kind == 'pretrained' else 'peft'} model, and "
            f"{type(model).__name__} holds {len(found)}. Use export.format=safetensors."
        )
    return found.popitem()


def _exported(part: Any, kind: str) -> set[int]:
    """The addresses of the tensors that the folder will hold."""
    if kind == "pretrained":
        return {each.data_ptr() for each in tensors(part.state_dict())}
    import peft

    return {each.data_ptr() for each in peft.get_peft_model_state_dict(part).values()}


def _trained_outside(model: nn.Module, exported: set[int], checkpoint: Checkpoint) -> list[str]:
    """The other tensors that train, or that differ between the checkpoint and the model as it is built."""

    def differs(name: str, built: Tensor) -> bool:
        if checkpoint.shapes.get(name) != built.shape:
            return False  # loading will say so
        checkpoint.read_into(name, saved := torch.empty_like(built))
        return not torch.equal(saved, built)

    others = {name: each for name, each in model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}
    others = {name: each for name, each in others.items() if each.data_ptr() not in exported}
    return [name for name, each in others.items() if each.requires_grad or differs(name, each)]


def _merged(model: Any) -> Any:
    """Merge the adapters. A tied weight gets a copy of its own first, or its twin would change with it."""
    uses = collections.Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    for layer in (module.base_layer for module in model.modules() if hasattr(module, "base_layer")):
        if uses[getattr(layer, "weight", None)] > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone())
    merged = model.merge_and_unload()
    if hasattr(merged, "config") and _ties(merged) != _ties(_stock(merged)) and not merged.config.is_encoder_decoder:
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    return merged


def _stock(model: Any) -> nn.Module:
    with torch.device("meta"):
        return type(model)(model.config)


def _ties(model: nn.Module) -> set[str]:
    """The further names of tied parameters."""
    return dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()


def _require_stock(model: Any) -> None:
    """Refuse a model after surgery: transformers would load it with random weights in place of the changed ones."""
    if not hasattr(model, "config"):
        return
    stock = _stock(model)
    if untied := sorted(_ties(stock) - _ties(model)):
        raise TrainkitError(
            f"export.format=pretrained: {listing(untied, 3)} has values of its own now, but transformers would tie it "
            "to another weight again. Use export.format=adapter or safetensors."
        )
    ours, theirs = ({(name, tuple(t.shape)) for name, t in each.state_dict().items()} for each in (model, stock))
    if changed := sorted({name for name, _ in ours ^ theirs}):
        raise TrainkitError(
            f"export.format=pretrained: the model is no longer a stock {type(model).__name__} ({listing(changed, 3)}), "
            "so transformers could not load it. Use export.format=safetensors, and repeat the surgery before loading."
        )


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

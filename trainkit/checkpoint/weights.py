"""Filling a model with weights: ours, or a safetensors file or state dict from elsewhere."""

import json
import logging
import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.shards import division_of, own_rows
from trainkit.checkpoint import adapters, folder
from trainkit.checkpoint.grown import Grown
from trainkit.checkpoint.manifest import ENCODING
from trainkit.checkpoint.reader import Checkpoint
from trainkit.errors import TrainkitError, listing, one_line

log = logging.getLogger(__name__)
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
Shards = Mapping[int, tuple[int, range]]  # by the id of a table's weight: its whole length, and this process's rows


def encoding_beside(weights: Path) -> Path:
    return weights.with_suffix(".vocabularies.json")


def inputs_beside(weights: Path) -> Path:
    return weights.with_suffix(".inputs.json")


def extra_beside(weights: Path) -> Path:
    """Where an export keeps the entries of the state dict that are plain values."""
    return weights.with_suffix(".extra.json")


class Foreign:
    """A safetensors or PyTorch file of weights from outside. It is mapped into memory, and nothing in it is run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_adapter = path.stem == "adapter_model" and path.with_name(adapters.CONFIG).is_file()
        loaded: Any
        try:
            with open(path, "rb") as file:
                is_safetensors = file.read(9)[8:] == b"{"
            if is_safetensors:
                import safetensors.torch

                loaded = safetensors.torch.load_file(path)
            else:
                loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError:
            raise TrainkitError(
                f"checkpoint.weights: {path} is not a plain state dict, and the objects in it could run code when "
                "loaded. Save just the weights, with torch.save(model.state_dict(), path)."
            ) from None
        except Exception as error:  # each of the readers has its own kinds
            raise TrainkitError(
                f"checkpoint.weights: {path} is damaged, or no file of weights ({one_line(error)}). Give another."
            ) from None
        for key in ("state_dict", "model_state_dict", "model"):
            if isinstance(loaded, Mapping) and isinstance(loaded.get(key), Mapping):
                loaded = loaded[key]
        items = loaded.items() if isinstance(loaded, Mapping) else ()
        self.tensors = {str(name): value for name, value in items if isinstance(value, Tensor)}
        self.shapes = {name: tuple(value.shape) for name, value in self.tensors.items()}

    def read_into(self, name: str, out: Tensor, first_row: int = 0) -> None:
        values = self.tensors[name]
        values = values.to_dense()
        out.detach().copy_(values[first_row : first_row + len(out)] if values.dim() else values)

    def extra_state(self) -> dict[str, Any]:
        return _read_beside(extra_beside(self.path)) or {}

    def arrays(self, name: str) -> dict[str, Any]:
        raise TrainkitError(f"{encoding_beside(self.path)} names a file, {name}, in place of ids. Export it again.")


Weights = Checkpoint | Foreign


def open_weights(given: str) -> Weights:
    path = folder.followed(given)
    if (path / adapters.CONFIG).is_file():
        path = next(path.glob("adapter_model.*"), path / "adapter_model.safetensors")
    return Foreign(path) if path.is_file() else folder.open_path(given, "checkpoint.weights")


def saved_encoding(weights: Weights) -> dict[str, Any] | None:
    if isinstance(weights, Checkpoint):
        return weights.json(ENCODING)
    return _read_beside(encoding_beside(weights.path))


def _read_beside(beside: Path) -> Any:
    try:
        return json.loads(beside.read_bytes()) if beside.exists() else None
    except ValueError:
        raise TrainkitError(f"{beside} is damaged. Export the weights again.") from None


def load(
    model: nn.Module,
    source: Weights,
    shards: Shards,
    strict: bool,
    wanted: Callable[[str], bool] = lambda _: True,
    trains: bool = True,
) -> None:
    """Copy the `wanted` keys into the model's tensors. Without `strict`, names match loosely and misfits are listed."""
    if isinstance(source, Foreign) and source.is_adapter:
        return adapters.load_adapter(model, source.path, source.tensors)
    held_now = model.state_dict(keep_vars=True)
    targets = {name: own_rows(value) for name, value in held_now.items() if isinstance(value, Tensor) and wanted(name)}
    divisions = {id(each): division for each in targets.values() if (division := division_of(each))}
    shards = {**shards, **{key: (each.shape[0], each.rows) for key, each in divisions.items()}}
    made = {name: value for name, value in source.extra_state().items() if wanted(name)}
    strict = strict or isinstance(source, Grown)
    for name in targets.keys() & made.keys():
        _fill_sparse(targets.pop(name), made.pop(name), f"{source.path} holds another model ({name} has another shape)")
    names = {name: name for name in targets if name in source.shapes} if strict else _match(targets, source.shapes)
    shapes = {
        name: (shards[id(t)][0], *t.shape[1:]) if id(t) in shards else tuple(t.shape) for name, t in targets.items()
    }
    reshaped = [name for name, theirs in names.items() if shapes[name] != source.shapes[theirs]]
    covered = {id(targets[name]) for name in names}
    problems = {
        "missing keys": [name for name, target in targets.items() if id(target) not in covered],
        "unexpected keys": sorted(filter(wanted, source.shapes.keys() - names.values())),
        "other shapes": [
            f"{name} is {list(source.shapes[names[name]])} there and {list(shapes[name])} here" for name in reshaped
        ],
    }
    report = "; ".join(f"{kind}: {listing(found)}" for kind, found in problems.items() if found)
    if (strict and report) or (targets and len(reshaped) == len(names)):
        fix = "take the weights that fit with checkpoint.weights" if strict else "give another file"
        if isinstance(source, Grown):
            raise TrainkitError(
                f"checkpoint.extend: {source.path} differs from this model in more than the rows of its vocabularies "
                f"({report}). Use the config that made it, with each table sized by ${{vocab:<field>}}, or {fix}."
            )
        raise TrainkitError(f"{source.path} holds another model ({report}). Use the config that made it, or {fix}.")
    if not trains and (reshaped or (problems["missing keys"] and problems["unexpected keys"])):
        raise TrainkitError(
            f"checkpoint.weights: {source.path} fits only in part ({report}), so results would come from untrained "
            "weights. Use the config that made it, or train from it first."
        )
    if report:
        log.warning(f"checkpoint.weights: {source.path} fits in part ({report}). Those keep their initial values.")

    held = {id(own_rows(each)) for each in (*model.parameters(), *model.buffers())}
    for name in {id(targets[name]): name for name in names if name not in reshaped}.values():
        target = targets[name]
        if target.layout != torch.strided:
            source.read_into(names[name], dense := torch.empty(target.shape, dtype=target.dtype))
            _fill_sparse(target, dense.to_sparse(target.sparse_dim()), name)
            continue
        if id(target) not in held:  # a hook made it for the state dict, and will take it back
            target = made[name] = torch.empty(target.shape, dtype=target.dtype)
        source.read_into(names[name], target, shards[id(target)][1].start if id(target) in shards else 0)
    if made:
        model.load_state_dict(made, strict=False)


def _fill_sparse(target: Tensor, listed: Tensor, misfit: str) -> None:
    if target.shape != listed.shape:
        raise TrainkitError(f"{misfit}. Use the config that made it.")
    blocks = tuple(target.values().shape[1:3]) if target.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    with torch.no_grad():
        target.copy_(listed.to_sparse(layout=target.layout, blocksize=blocks).to(target.device))


def _match(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, str]:
    """Map the model's names to the file's, ignoring wrappers, and removing the prefix that gives most matches."""

    def bare(name: str) -> list[str]:
        return [step for step in name.split(".") if step not in _WRAPPERS]

    def under(prefix: list[str]) -> dict[str, str]:
        theirs_bare = {tuple(bare(name)[len(prefix) :]): name for name in theirs if bare(name)[: len(prefix)] == prefix}
        found = {name: theirs_bare[tuple(bare(name))] for name in ours if tuple(bare(name)) in theirs_bare}
        return found | {name: name for name in ours if name in theirs and not prefix}

    prefixes = sorted(
        {tuple(bare(name)[:depth]) for name in theirs for depth in range(3)} | {()}, key=lambda each: (len(each), each)
    )
    return max((under(list(prefix)) for prefix in prefixes), key=len)

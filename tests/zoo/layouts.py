"""The overrides of each layout, for a given model."""

import random

from torch import nn

_CARDS = "simulate.devices=2", "simulate.strict=true", "placement.default=cuda:0"
_HALVES = "trainer.micro_batches=2"


def _blocks(module, path=""):
    """The outermost layers that the model keeps in ModuleLists."""
    found = []
    for name, child in module.named_children():
        is_layer = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        found += [f"{path}{name}"] if is_layer else _blocks(child, f"{path}{name}.")
    return found


def _split(model):
    """The second half of the blocks goes on the second card, with all that is defined after them, ties included."""
    blocks, paths = _blocks(model), _leaves(model)
    first = f"{blocks[len(blocks) // 2]}." if blocks else paths[len(paths) // 2]
    start = next(index for index, path in enumerate(paths) if f"{path}.".startswith(first))
    later = [path for path in paths[start:] if not any(f"{path}.".startswith(f"{block}.") for block in blocks)]
    return [*_CARDS, *(f"placement.{path}=cuda:1" for path in [*blocks[len(blocks) // 2 :], *later])]


def _scattered(model):
    choose = random.Random(0).choice
    return [*_CARDS, *(f"placement.{path}={choose(['cpu', 'cuda:0', 'cuda:1'])}" for path in _leaves(model))]


def _leaves(model):
    """The modules that have parameters and no children, unless the model holds them under two paths."""
    modules = dict(model.named_modules(remove_duplicate=False))
    every = list(modules.values())
    return [
        path
        for path, module in modules.items()
        if not list(module.children()) and list(module.parameters()) and every.count(module) == 1
    ]


LAYOUTS = {
    "scattered": _scattered,
    "offload": lambda model: [*_CARDS, "offload.**=weights"],
    "micro": lambda model: ["placement=cpu", _HALVES],
    "recompute": lambda model: ["placement=cpu", f"trainer.recompute=[{','.join(_blocks(model) or _leaves(model))}]"],
    "dp": lambda model: [*_CARDS, "parallel.mode=dp"],
    "split": _split,
    "pipeline": lambda model: [*_split(model), _HALVES, "parallel.pipeline=true"],
    "ddp": lambda model: ["placement=cpu", "parallel.mode=ddp"],
    "shard": lambda model: ["placement=cpu", "parallel.mode=ddp", "parallel.shard=auto"],
}
IN_TWO_PROCESSES = {"ddp", "shard"}
IN_MICRO_BATCHES = {"micro", "pipeline"}

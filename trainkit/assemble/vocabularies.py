"""Finding the tensors of a model that have a row for each id of a vocabulary.

Sizes cannot tell, since two fields with one max_size have the same, and so may a hidden layer. So a probe builds the
model again, with vocabularies that are each longer by another amount.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from trainkit.assemble.context import Context
from trainkit.checkpoint.grown import Grown, Origins
from trainkit.config.schema import Config
from trainkit.config.targets import Targets
from trainkit.data.encoding import Encoding
from trainkit.errors import TrainkitError
from trainkit.probes.process import ProbeFailed, in_child_process
from trainkit.tables.construct import Construction
from trainkit.tables.forward import Stock

Shapes = Mapping[str, tuple[int, ...]]
Build = Callable[[Targets], nn.Module]


def match_tensors(context: Context, model: nn.Module, build: Build | None) -> None:
    """Note in the encoding which tensors follow which vocabulary, and tell an extended checkpoint where rows go.

    `build` makes the model from its config, if it has one. A run that resumes or scores knows all this already.
    """
    config, start = context.config, context.weights
    owners = {field.owner(name) for name, field in config.data.fields.items() if field.is_category}
    if not owners or context.checkpoint or config.command not in ("train", "check"):
        return
    encoding, shapes, embeddings = context.splits.fitted(), _shapes(model), _embeddings(model)
    sizes = {name: len(each) for name, each in encoding.vocabularies.items() if name in owners}
    extras = {name: len(sizes) + 1 + index for index, name in enumerate(sizes)}  # none is a sum of others
    probed: Shapes = {}
    if build and (encoding.origins or any(shapes[name][0] in sizes.values() for name in embeddings)):
        probed = context.world.first(lambda: _probe(build, context.targets, encoding, extras))

    by_rows = {(size, size + extras[field]): field for field, size in sizes.items()}
    rows = {name: (*shapes[name][:1], *probed[name][:1]) for name in shapes if name in probed}
    found = {name: by_rows[pair] for name, pair in rows.items() if pair in by_rows}
    by_hand = {field: sizes[field] for field in _used(config) & sizes.keys() - {*found.values()}}
    others = {name: shapes[name] for name in embeddings if name not in found}
    hashed = {field: len(coder) for field, coder in encoding.coders.items() if field in owners and field not in sizes}
    rivals = {field: size for field, size in (by_hand | hashed).items() if field != config.task.target}
    encoding.tensors = found | {name: field for name, field in by_size(others, rivals).items() if field in sizes}

    if isinstance(start, Grown):
        moved = _moved(start.shapes, shapes, encoding)
        for field, origins in encoding.origins.items():
            if field in _used(config) and not any(np.array_equal(each, origins) for each in moved.values()):
                raise _without_rows(field, "no tensor of the model is known to have a row for each")
            if len(origins) == origins[-1] + 1:  # the model has its old shapes, so loading would notice nothing
                _refuse_others(field, len(origins), shapes, None if field in by_hand else probed, extras[field], moved)
        start.follow(moved)

    loaded = set(start.shapes.values()) if start else set()
    encoding.untrained = [
        name
        for name, module in embeddings.items()
        if name in encoding.tensors and module.padding_idx != module.num_embeddings - 1 and module.num_embeddings > 1
        if (name in encoding.untrained if shapes[name] in loaded else module.weight.requires_grad)
    ]


def by_size(shapes: Shapes, sizes: Mapping[str, int]) -> dict[str, str]:
    """For sizes that were given by hand: the field of each tensor that has as many rows as just one vocabulary."""
    fields = {name: [each for each, size in sizes.items() if shape[:1] == (size,)] for name, shape in shapes.items()}
    return {name: each[0] for name, each in fields.items() if len(each) == 1}


def _moved(old: Shapes, new: Shapes, encoding: Encoding) -> dict[str, Origins]:
    """The origins of each tensor's rows. One that was resized by hand is known by its rows before and after."""
    moved = {}
    for name in old.keys() & new.keys():
        fields = (
            [encoding.tensors[name]] if name in encoding.tensors else encoding.origins if old[name] != new[name] else []
        )
        rows = (*old[name][:1], *new[name][:1])
        choices = [encoding.origins[field] for field in fields if field in encoding.origins]
        choices = [origins for origins in choices if rows == (origins[-1] + 1, len(origins))]
        if choices and all(np.array_equal(each, choices[0]) for each in choices):
            moved[name] = choices[0]
    return moved


def _refuse_others(
    field: str, size: int, shapes: Shapes, probed: Shapes | None, extra: int, moved: Collection[str]
) -> None:
    """Refuse a tensor that may hold something for each id, but whose rows are not moved with them."""
    for name, shape in shapes.items():
        first = int(name in moved)
        if probed is None:
            is_suspect = size in shape[first:]
        else:
            lengths = zip(shape[first:], probed.get(name, shape)[first:], strict=False)
            is_suspect = any(size <= real < longer and not (longer - real) % extra for real, longer in lengths)
        if is_suspect:
            raise _without_rows(field, f"it is not known where they are in {name}, of shape {list(shape)}")


def _without_rows(field: str, cause: str) -> TrainkitError:
    return TrainkitError(
        f"checkpoint.extend: {field} has new ids or has lost some, but {cause}. So an id could take over what was "
        f"trained for another. Give its tables exactly ${{vocab:{field}}} rows, or keep the old vocabulary, with "
        "checkpoint.weights."
    )


def _probe(build: Build, targets: Targets, encoding: Encoding, extras: Mapping[str, int]) -> Shapes:
    """The shapes of the model with longer vocabularies, or none if it cannot be built with those."""

    def work(_: None) -> Shapes:
        longer = {encoding.coders[name]: encoding.vocabularies[name].padded(extra) for name, extra in extras.items()}
        padded = replace(encoding, coders={name: longer.get(each, each) for name, each in encoding.coders.items()})
        with Construction(defer=True, processes=0).watching(True):
            return _shapes(build(Targets({**targets.late, "vocab": padded.vocab, "ids": padded.ids})))

    with contextlib.suppress(ProbeFailed, TrainkitError):
        return in_child_process(work, lambda: None)
    return {}


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    tensors = {name: each for name, each in model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}
    return {name: tuple(each.shape) for name, each in tensors.items() if not nn.parameter.is_lazy(each)}


def _embeddings(model: nn.Module) -> dict[str, Stock]:
    """By the names of their weights in the state dict."""
    stock = [each for each in model.modules() if isinstance(each, Stock)]
    by_weight = {id(weight): each for each in stock for name, weight in each.named_parameters() if name == "weight"}
    return {
        name: by_weight[id(each)] for name, each in model.state_dict(keep_vars=True).items() if id(each) in by_weight
    }


def _used(config: Config) -> set[str]:
    """The fields whose vocabularies reach the model or its loss."""
    task = config.task
    inputs = list(task.inputs.values()) if isinstance(task.inputs, dict) else task.inputs
    return {
        field.owner(name)
        for name, field in config.data.fields.items()
        if inputs is None or task.step or name in (*inputs, task.target)
    }

"""Which fields of a batch go to which arguments of the model."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trainkit.config.kinds import Key
from trainkit.config.schema import TaskConfig
from trainkit.errors import TrainkitError, listing
from trainkit.tasks.task import pick

Binding = tuple[list[Key], dict[str, Key]]  # positional, and by keyword


def _positive_index(key: Key | None, count: int) -> Key | None:
    return key % count if isinstance(key, int) else key


class Inputs:
    """Passes a batch's fields to the model. The first batch settles which: by default all but the target."""

    def __init__(self, config: TaskConfig, model: nn.Module, passes_target: bool) -> None:
        self._listed, self._model, self._passes_target = config.inputs, model, passes_target
        self._target, self._weight = config.target, config.sample_weight
        self._binding: Binding | None = None

    def call_model(self, fields: Any, has_target: bool = True) -> Any:
        fields = [fields] if isinstance(fields, Tensor) else fields
        positional, keywords = self._binding or self._bind(fields, has_target)
        return self._model(
            *[fields[key] for key in positional], **{name: fields[key] for name, key in keywords.items()}
        )

    def target(self, fields: Any) -> Any:
        if self._binding is None:
            self._bind([fields] if isinstance(fields, Tensor) else fields, has_target=True)
        return pick(fields, self._target, "task.target")

    def _bind(self, fields: Any, has_target: bool) -> Binding:
        names: list[Any] = list(fields) if isinstance(fields, Mapping) else list(range(len(fields)))
        names = [name for name in names if name not in (self._weight, _positive_index(self._weight, len(names)))]
        if self._target is None and not self._passes_target and not isinstance(fields, Mapping):
            # Samples to predict on may come with or without their target.
            self._target = names[-1] if has_target or self._binding_error(names, {}) else None
        if self._target is not None and has_target:
            pick(fields, self._target, "task.target")
        inputs = self._default(names, isinstance(fields, Mapping)) if self._listed is None else self._listed
        binding: Binding = ([], inputs) if isinstance(inputs, dict) else (inputs, {})
        for key in (*binding[0], *binding[1].values()):
            pick(fields, key, "task.inputs")
        if error := self._binding_error(*binding):
            raise TrainkitError(
                f"task.inputs: the model's forward cannot take the fields {listing(inputs)} ({error}). "
                "List them in forward's order, or map its argument names to them."
            )
        self._binding = binding
        return binding

    def _default(self, names: list[Any], are_named: bool) -> list[Key] | dict[str, Key]:
        rest = [name for name in names if name != self._target or self._passes_target]
        unpadded = [name for name in rest if not (str(name).endswith("_lengths") and name[:-8] in names)]
        for attempt in (rest, unpadded) if are_named else ():
            if not self._binding_error([], by_name := {name: name for name in attempt}):
                return by_name
        return unpadded

    def _binding_error(self, positional: list[Key], keywords: dict[str, Key]) -> str | None:
        try:
            inspect.signature(self._model.forward).bind(*positional, **keywords)
        except TypeError as error:
            return str(error)
        except ValueError:  # TorchScript has no signature
            return "it takes no keywords" if keywords else None
        return None

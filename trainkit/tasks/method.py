"""`predict.method`: a method of the model is called in place of forward."""

import inspect
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from trainkit.config.schema import TaskConfig
from trainkit.errors import TrainkitError, listing, suggest
from trainkit.tasks.task import Result, Task
from trainkit.tasks.weighting import Weighting


class Method(Task):
    weighting = Weighting()

    def __init__(self, name: str, config: TaskConfig, model: nn.Module) -> None:
        self.model, self._name, self._config = model, name, config
        try:
            method = attrgetter(name)(model)
            self._parameters = inspect.signature(method.forward if isinstance(method, nn.Module) else method).parameters
        except (AttributeError, TypeError):
            own = [each for each in dir(type(model)) if not each.startswith("_") and not hasattr(nn.Module, each)]
            known = [*own, *dict(model.named_children())]
            raise TrainkitError(f"predict.method: the model has no method {name}. {suggest(name, known)}") from None

    def takes(self, fields: Collection[str]) -> list[str] | None:
        """The fields that its arguments are named after, or None if it is given all but the target, in order."""
        if any(each.kind is each.VAR_KEYWORD for each in self._parameters.values()):
            return [name for name in fields if name not in (self._config.target, self._config.sample_weight)]
        required = [name for name, each in self._parameters.items() if each.default is each.empty]
        return [name for name in self._parameters if name in fields] if set(required) <= set(fields) else None

    def predict(self, fields: Any) -> Any:
        method, fields = attrgetter(self._name)(self.model), [fields] if isinstance(fields, Tensor) else fields
        if isinstance(fields, Mapping) and (names := self.takes(fields)) is not None:
            return method(**{name: fields[name] for name in names})
        items = fields.items() if isinstance(fields, Mapping) else enumerate(fields)
        given = {name: each for name, each in items if name not in (self._config.target, self._config.sample_weight)}
        if len(given) < len(self._parameters) or (isinstance(fields, Mapping) and len(given) > len(self._parameters)):
            raise TrainkitError(
                f"predict.method: {self._name} takes {listing(self._parameters)}, and the fields are {listing(given)}. "
                "Name its arguments after the fields, or leave only its inputs in data.fields."
            )
        return method(*list(given.values())[: len(self._parameters)])

    def __call__(self, fields: Any) -> Result:
        raise TrainkitError("predict.method gives no loss, so it is for command=predict alone. Remove it.")

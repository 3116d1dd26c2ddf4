"""Turn a `_target_` and its arguments into an object, catching typos on the way."""

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainkit.config.kinds import Target
from trainkit.errors import TrainkitError, one_line, suggest

LATE = ("vocab", "width", "values", "ids", "total_steps")  # interpolations that only the data can answer
_PLACEHOLDER = re.compile(rf"<({'|'.join(LATE)}):(.*)>")
_SPECIAL = ("_target_", "_args_", "_partial_", "_convert_")


def placeholder(name: str, argument: str) -> str:
    return f"<{name}:{argument}>"


def locate(name: str, key: str) -> Any:
    """Import what a dotted name stands for."""
    first, *rest = str(name).split(".")
    found: Any = None
    try:
        found = importlib.import_module(first)
        for part in rest:
            if not hasattr(found, part) and hasattr(found, "__path__"):
                importlib.import_module(f"{found.__name__}.{part}")
            found = getattr(found, part)
    except (ImportError, AttributeError, ValueError) as error:
        missing = str(getattr(error, "name", None) or first)
        if isinstance(error, ImportError) and not f"{name}.".startswith(f"{missing}."):
            fix = f"Install it: pip install {missing.partition('.')[0]}."
        elif found is None:
            fix = f"Run from the folder that holds {first}.py, or install that package."
        else:
            fix = suggest(missing.rpartition(".")[2], [n for n in dir(found) if n[0] != "_"], "names there")
        raise TrainkitError(f"{key}: cannot import {name} ({one_line(error)}). {fix}") from None
    return found


@dataclass(frozen=True)
class Targets:
    """Makes objects from config. `late` answers each of the `LATE` interpolations."""

    late: Mapping[str, Callable[[str], Any]] = field(default_factory=dict)

    def partial(self, spec: Target, key: str) -> functools.partial[Any]:
        """The target with its configured arguments bound, not yet called."""
        spec = {"_target_": spec} if isinstance(spec, str) else spec
        if "_target_" not in spec:
            raise TrainkitError(f"{key} has no _target_. Set {key}._target_ to a class or function, as in my.Net.")
        target = locate(spec["_target_"], key)
        if not callable(target):
            raise TrainkitError(f"{key}: {spec['_target_']} cannot be called. Name a class or a function.")
        known = _keywords(target)
        for name in spec:
            if known is not None and name not in (*known, *_SPECIAL):
                raise TrainkitError(
                    f"{key}.{name}: {spec['_target_']} takes no such argument. {suggest(name, known, 'arguments')}"
                )
        keywords = {name: self.value(item, f"{key}.{name}") for name, item in spec.items() if name not in _SPECIAL}
        return functools.partial(target, *self.value(spec.get("_args_", []), f"{key}._args_"), **keywords)

    def create(self, spec: Target, key: str, *arguments: Any) -> Any:
        return call(self.partial(spec, key), key, *arguments)

    def function(self, spec: Target, key: str) -> Callable[..., Any]:
        """Make a function. A target that still lacks arguments is the function itself; any other is called for it."""
        bound = self.partial(spec, key)
        if (isinstance(spec, dict) and spec.get("_partial_")) or _lacks_arguments(bound):
            return bound
        made = call(bound, key)
        if not callable(made):
            raise TrainkitError(f"{key} gave {type(made).__name__}, not something to call. Name a function or class.")
        return made

    def value(self, item: Any, key: str) -> Any:
        """An argument, with nested targets made and placeholders answered."""
        if isinstance(item, list):
            return [self.value(each, f"{key}.{index}") for index, each in enumerate(item)]
        if isinstance(item, dict):
            if "_target_" in item:
                return self.partial(item, key) if item.get("_partial_") else self.create(item, key)
            return {name: self.value(each, f"{key}.{name}") for name, each in item.items()}
        if isinstance(item, str) and (match := _PLACEHOLDER.fullmatch(item)):
            if match[1] not in self.late:
                raise TrainkitError(f"{key}: ${{{match[1]}:}} is not known until the data is open. Give a number.")
            try:
                return self.late[match[1]](match[2])
            except TrainkitError as error:
                raise TrainkitError(f"{key}: {error}") from None
        return item


def call(function: Callable[..., Any], key: str, *arguments: Any, **keywords: Any) -> Any:
    """Call a target, and take the errors that mean a bad argument as errors in the config."""
    try:
        return function(*arguments, **keywords)
    except (TypeError, ValueError, OSError, ImportError) as error:
        name = getattr(getattr(function, "func", function), "__name__", "it")
        raise TrainkitError(
            f"{key}: {name} failed with {type(error).__name__}: {one_line(error)}. Check the arguments under {key}."
        ) from error


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def _keywords(target: Callable[..., Any]) -> list[str] | None:
    parameters = _parameters(target)
    if parameters is None or any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return [each.name for each in parameters]


def _lacks_arguments(bound: functools.partial[Any]) -> bool:
    parameters = _parameters(bound)
    is_class = inspect.isclass(bound.func)
    if parameters is None:
        return not is_class
    open_ended = {inspect.Parameter.VAR_KEYWORD, *([inspect.Parameter.VAR_POSITIONAL] if is_class else [])}
    return any(each.default is each.empty and each.kind not in open_ended for each in parameters)

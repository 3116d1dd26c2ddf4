"""A torch optimizer's state, keyed by parameter name, so that it loads under any layout."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base import randomness
from trainkit.base.devices import CPU
from trainkit.base.nested import leaves, map_tensors
from trainkit.base.shards import StateRows, division_of
from trainkit.engine.divided import REPLICATED_STATE, guard_state, is_divided
from trainkit.errors import TrainkitError, one_line
from trainkit.internals import pytorch
from trainkit.offload.state import place_loaded_state

_Decode = Callable[..., Any]


def sample_state(
    make: Callable[..., Any], device: torch.device = CPU, options: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """The state that an optimizer keeps for an 8 x 8 parameter, if it can be stepped alone."""
    for sparse in (False, True):
        with contextlib.suppress(Exception), randomness.preserved([device]):
            parameter = nn.Parameter(torch.ones(8, 8, device=device))
            optimizer = make([{**options, "params": [parameter]}])
            parameter.grad = torch.ones_like(parameter).to_sparse(1) if sparse else torch.ones_like(parameter)
            optimizer.step()
            return optimizer.state[parameter]
    return {}


class DenseState:
    """Goes through the optimizer's own `state_dict`, and adds what wrappers often leave out of theirs.

    That is any optimizer inside it with state of its own, and attributes that have changed since it was made.
    """

    def __init__(
        self, optimizer: Any, parameters: Mapping[str, nn.Parameter], make: Callable[..., Any], key: str
    ) -> None:
        self._optimizer, self._make, self._key = optimizer, make, key
        self._inner = {
            name: DenseState(each, parameters, make, key)
            for name, each in vars(optimizer).items()
            if isinstance(each, torch.optim.Optimizer) and each.state is not getattr(optimizer, "state", None)
        }
        self.set_parameters(parameters)
        self._initial = copy.deepcopy(
            {name: each for name, each in self._attributes().items() if not _has_tensors(each)}
        )

    def set_parameters(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self._parameters, self._names = parameters, {parameter: name for name, parameter in parameters.items()}
        for each in self._inner.values():
            each.set_parameters(parameters)

    def state_dict(self) -> dict[str, Any]:
        own, state = self._split(self._optimizer.state_dict())
        changed = {
            name: each
            for name, each in self._attributes().items()
            if _has_tensors(each) or name not in self._initial or each != self._initial[name]
        }
        extra = {
            "own": own,
            "attributes": changed,
            "inner": {name: each.state_dict() for name, each in self._inner.items()},
        }
        state = {name: self._marked(self._parameters[name], each) for name, each in state.items()}
        return {"state": state} | {name: each for name, each in extra.items() if each}

    def _marked(self, parameter: Tensor, state: Any) -> Any:
        if not (division := division_of(parameter)):
            return state
        return {
            key: StateRows(division.name, f"{self._key}/{key}", each) if is_divided(parameter, key, each) else each
            for key, each in state.items()
        }

    def load_state_dict(self, saved: dict[str, Any], decode: _Decode) -> None:
        optimizer, fresh = self._optimizer, self._optimizer.state_dict()
        state = self._on_devices(saved["state"], decode)
        given = fresh | self._placed(decode(saved.get("own", {})), fresh)
        if indices := self._indices(fresh):
            by_index = {index: state[name] for index, name in indices.items() if name in state}
            given["state"] = given["state"] | by_index
        groups, slots = list(optimizer.param_groups), getattr(optimizer, "state", None)
        try:
            optimizer.load_state_dict(given)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise TrainkitError(
                f"checkpoint.load: {self._key} cannot take its saved state ({one_line(error)}). Restore trainer.freeze "
                "and param_groups as they were, or start a new run from the weights with checkpoint.weights."
            ) from error
        self._restore_containers(groups, slots)
        if not indices and slots is not None:  # as for a checkpoint that holds only the state of each parameter
            slots.update({self._parameters[name]: values for name, values in state.items()})
        for name, values in state.items():  # torch casts all state to the parameter's type, and mangles text
            if (held := optimizer.state.get(self._parameters[name])) is not None:
                held.update({key: value for key, value in values.items() if key in held})
        for name in self._inner.keys() & saved.get("inner", {}).keys():
            self._inner[name].load_state_dict(saved["inner"][name], decode)
        for name, value in self._placed(decode(saved.get("attributes", {})), vars(optimizer)).items():
            setattr(optimizer, name, value)
        guard_state(optimizer)

    def _attributes(self) -> dict[str, Any]:
        """The optimizer's attributes that hold only numbers and tensors, and none of the parameters."""

        def is_state(leaf: Any) -> bool:
            return isinstance(leaf, int | float | None) or (isinstance(leaf, Tensor) and leaf not in self._names)

        def has_plain_keys(value: Any) -> bool:
            return not isinstance(value, Mapping) or all(isinstance(key, str | int) for key in value)

        own = pytorch.own_attributes(self._optimizer)
        return {name: each for name, each in own.items() if has_plain_keys(each) and all(map(is_state, leaves(each)))}

    def _indices(self, packed: dict[str, Any]) -> dict[int, str]:
        """The name behind each of torch's numbers, if the state dict has torch's form."""
        if not isinstance(packed.get("state"), Mapping) or "param_groups" not in packed:
            return {}
        numbers = [index for group in packed["param_groups"] for index in group["params"]]
        parameters = [each for group in self._optimizer.param_groups for each in group["params"]]
        return {
            index: self._names[each] for index, each in zip(numbers, parameters, strict=False) if each in self._names
        }

    def _split(self, packed: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """What is the optimizer's own, and each parameter's state."""
        indices = self._indices(packed)
        if not indices:
            return packed, {}
        own = {key: value for key, value in packed.items() if key not in ("state", "param_groups")}
        if shared := {key: value for key, value in packed["state"].items() if key not in indices}:
            own["state"] = shared
        return own, {indices[index]: value for index, value in packed["state"].items() if index in indices}

    def _on_devices(self, saved: dict[str, Any], decode: _Decode) -> dict[str, dict[str, Any]]:
        """Move loaded state to where the optimizer would have made it, which for a step count is often the host."""
        state = {}
        for group in self._optimizer.param_groups:
            samples: dict[torch.device, dict[str, Any]] = {CPU: {}}
            for parameter in (each for each in group["params"] if self._names.get(each) in saved):
                if parameter.device not in samples:
                    samples[parameter.device] = sample_state(self._make, parameter.device, group)
                like, name = samples[parameter.device], self._names[parameter]
                state[name] = {
                    key: value if _is_on_host(like.get(key)) else _beside(parameter, value)
                    for key, value in _read(parameter, saved[name], decode).items()
                }
        return state

    def _placed(self, value: Any, like: Any) -> Any:
        """Other tensors go where the new optimizer has their counterparts, or beside the parameter that they mirror."""
        parameters = [each for group in self._optimizer.param_groups for each in group["params"]]
        if isinstance(value, Tensor) and isinstance(like, Tensor):
            return place_loaded_state(like, value)
        if isinstance(value, Tensor):
            places = {each.device for each in parameters if each.shape == value.shape and each.dim()}
            return value.to(places.pop() if len(places) == 1 else CPU)
        if isinstance(value, dict):
            like = like if isinstance(like, Mapping) else {}
            return {key: self._placed_item(item, like.get(key), key, parameters) for key, item in value.items()}
        if isinstance(value, list | tuple):
            like = like if isinstance(like, list | tuple) and len(like) == len(value) else [None] * len(value)
            return type(value)(
                self._placed_item(item, like[index], index, parameters) for index, item in enumerate(value)
            )
        return value

    def _placed_item(self, item: Any, like: Any, key: Any, parameters: list[Tensor]) -> Any:
        mirrored = parameters[key] if like is None and isinstance(key, int) and 0 <= key < len(parameters) else None
        if mirrored is None:
            return self._placed(item, like)
        return map_tensors(lambda each: self._placed(each, mirrored if each.shape == mirrored.shape else None), item)

    def _restore_containers(self, groups: list[dict[str, Any]], slots: Any) -> None:
        """Torch loads into new containers, which would cut a wrapper off from the optimizer inside it."""
        optimizer = self._optimizer
        sharers = [optimizer, *(each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer))]
        for old, new in zip(groups, optimizer.param_groups, strict=False):
            old.update(new)
        for each in sharers:
            if any(map(_same_parameters, each.param_groups, groups)):
                each.param_groups[:] = [*groups, *each.param_groups[len(groups) :]]
        if slots is not None and optimizer.state is not slots and any(each.state is slots for each in sharers):
            slots.update(optimizer.state)
            optimizer.state = slots


def _read(parameter: Tensor, saved: dict[str, Any], decode: _Decode) -> dict[str, Any]:
    if not (division := division_of(parameter)):
        return decode(saved)
    return {key: decode(each, None if key in REPLICATED_STATE else division) for key, each in saved.items()}


def _same_parameters(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one["params"] is other["params"]


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in leaves(value))


def _is_on_host(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu


def _beside(parameter: Tensor, value: Any) -> Any:
    return map_tensors(lambda each: place_loaded_state(parameter, each), value)

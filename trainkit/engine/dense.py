"""Ordinary parameters, with a torch optimizer and its schedule."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from trainkit.base import norms
from trainkit.base.shards import division_of, own_rows
from trainkit.engine import divided
from trainkit.engine.dense_state import DenseState
from trainkit.engine.schedules import Schedule
from trainkit.errors import TrainkitError, listing
from trainkit.internals.pytorch import are_finite, stored_values
from trainkit.offload.state import OffloadedState

log = logging.getLogger(__name__)
Options = dict[str, dict[str, Any]]  # by group
_SMALL = 1 << 17  # numbers. Smaller gradients are checked in one call; for larger ones, a sum each is quicker.


class DenseOptimizer:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        optimizer: Any,
        group_names: list[str],
        make: Callable[..., Any],
        make_schedule: Callable[[Any], Schedule],
        name: str = "",
    ) -> None:
        """`make` makes another optimizer of its kind. `name` is its key under `optimizers`."""
        self._names, self._built_with = list(group_names), set(parameters.values())
        self.optimizer, self._name, self.key = optimizer, name, (key := f"optimizers.{name}" if name else "optimizer")
        self._make = make
        self._hold(parameters)
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        if self.needs_closure and self._offloaded.names:
            raise TrainkitError(
                f"{key}: this one takes all gradients as one vector on the card, so it cannot be used with offload. "
                "Remove those keys, or choose another optimizer."
            )
        self._state = DenseState(self.optimizer, parameters, make, key)
        self._configured = self._options()
        self.schedule = make_schedule(self.optimizer)
        first = self._configured["default"]
        self._full_lr = self.optimizer.param_groups[0].get("max_lr", first.get("initial_lr", first.get("lr")))

    def _hold(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self.parameters, self._listed = parameters, list(parameters.values())
        self._offloaded = OffloadedState(parameters)
        self._is_sharded = any(map(division_of, self._listed))
        if self._is_sharded:
            divided.check_optimizer(self.optimizer, self._make, self.key)
        self._has_quick_check = all(each.is_cpu for each in self._listed)
        self._small = [each for each in self._listed if each.numel() < _SMALL]
        self._large = {name: each for name, each in parameters.items() if each.numel() >= _SMALL}

    def add(self, name: str, group: dict[str, Any]) -> None:
        """Add parameters to the group of this name, which is made with these options if it is new."""
        if name in self._groups():
            self._groups()[name]["params"] += group["params"]
        else:
            self.optimizer.add_param_group(group)
            self._names.append(name)

    def caught_up(self, group: dict[str, Any]) -> dict[str, Any]:
        """A group of the config's that joins late, with the rate that the schedule has come to."""
        first = self.optimizer.param_groups[0]
        if "max_lr" in first:  # a cycle, which sets the rates itself
            return group | {key: first[key] for key in {"lr", *first.keys() - {"params", *self.optimizer.defaults}}}
        rate = group.get("lr", self.optimizer.defaults.get("lr"))
        return group | {"initial_lr": rate, "lr": rate * self.factor()} if self.schedule.scheduler else group

    def follow_groups(self, names: Mapping[Tensor, str]) -> None:
        """Take in what has been added to the torch optimizer, and drop the parameters that have left the model."""
        groups, known = self.optimizer.param_groups, set(self._listed)
        for group in groups:
            group["params"][:] = map(own_rows, group["params"])
            for parameter in (each for each in list(group["params"]) if each not in names):
                if parameter not in known:
                    raise TrainkitError(
                        f"{self.key} was given a tensor of shape {list(parameter.shape)} that is a table or no "
                        "parameter of the model, so it could not be saved. Make it part of the model first. "
                        "A table needs only requires_grad_(True)."
                    )
                group["params"][:] = [each for each in group["params"] if each is not parameter]
                self.optimizer.state.pop(parameter, None)
        self._names += [f"added-{index}" for index in range(len(self._names), len(groups))]
        self._hold({names[each]: each for group in groups for each in group["params"]})
        self._state.set_parameters(self.parameters)
        self.schedule.cover_new_groups()

    def zero_grad(self) -> None:
        for parameter in self._listed:
            parameter.grad = None

    def gradients(self) -> list[Tensor]:
        return [grad for _, grad in _gradients(self.parameters)]

    def unchecked_gradients(self) -> list[tuple[str, Tensor]]:
        if self._has_quick_check:
            try:
                if are_finite([grad for each in self._small if (grad := each.grad) is not None]):
                    return _gradients(self._large) if self._large else []
            except RuntimeError:  # sparse or complex
                self._has_quick_check = False
        return _gradients(self.parameters)

    def norm(self) -> Tensor:
        for parameter in self._listed:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        return norms.total_norm(self.gradients())

    def step(self, scale: Tensor | None = None) -> None:
        if scale is not None:
            norms.multiply(self.gradients(), scale)
        if self._is_sharded:
            divided.step(self.optimizer, self._listed, lambda: self._offloaded.step(self.optimizer))
        else:
            self._offloaded.step(self.optimizer)

    def advance(self) -> None:
        self.schedule.advance()

    def factor(self) -> float:
        """How far the schedule has scaled the learning rate."""
        if not self.schedule.scheduler or not self._full_lr:
            return 1.0
        return float(self.optimizer.param_groups[0]["lr"] / self._full_lr)

    def rates(self) -> dict[str, float]:
        rates = {name: float(group["lr"]) for name, group in self._groups().items() if group.get("lr") is not None}
        prefix = f"train/lr/{self._name}".rstrip("/")
        return {prefix if name == "default" else f"{prefix}/{name}": rate for name, rate in rates.items()}

    def sizes(self) -> list[str]:
        """A line for the log, with its size, for each group that has parameters."""
        return [
            f"{self.key} ({type(self.optimizer).__name__}){'' if name == 'default' else f', group {name}'}: "
            f"{sum(map(divided.whole_size, own)):,} parameters in {len(own):,} tensors"
            for name, group in self._groups().items()
            if (own := group["params"])
        ]

    def kinds(self, with_schedule: bool) -> dict[str, str | None]:
        """The class names of the optimizer and of its scheduler, by config key."""
        kinds: dict[str, str | None] = {self.key: type(self.optimizer).__name__}
        if with_schedule:
            scheduler = self.schedule.scheduler
            kinds[f"{self.key}.scheduler" if self._name else "scheduler"] = scheduler and type(scheduler).__name__
        return kinds

    def _groups(self) -> dict[str, dict[str, Any]]:
        return dict(zip(self._names, self.optimizer.param_groups, strict=False))

    def _options(self) -> Options:
        return {
            name: {
                key: value.clone() if isinstance(value, Tensor) else value
                for key, value in group.items()
                if key != "params"
            }
            for name, group in self._groups().items()
        }

    def state_dict(self) -> dict[str, Any]:
        names = {each: name for name, each in self.parameters.items() if each not in self._built_with}
        added = {
            name: own
            for name, group in self._groups().items()
            if (own := [names[each] for each in group["params"] if each in names])
        }
        return self._state.state_dict() | {
            **({"added": added} if added else {}),
            "groups": self._options(),
            "scheduler": self.schedule.state_dict(),
            "schedule_steps": self.schedule.steps,
            "configured": {"groups": self._configured, **self.schedule.configured},
        }

    def load_state_dict(self, saved: dict[str, Any], decode: Callable[..., Any]) -> None:
        """Carry on from the saved values, except where the config has been changed since."""
        groups, then = decode(saved["groups"]), decode(saved["configured"])
        edited = {name: _differences(then["groups"].get(name, {}), now) for name, now in self._configured.items()}
        changes = [
            f"{key} ({then['groups'][name][key]} to {self._configured[name][key]})"
            for name, keys in edited.items()
            for key in keys
        ]
        if (old := list(then["groups"])) != (new := list(self._configured)):  # a scheduler knows them by their places
            changes.append(f"the groups of {self.key} ({', '.join(old)} to {', '.join(new)})")
        changes += self.schedule.changes_since(then)
        fresh, scheduled = self._options(), {}
        if changes and self.schedule.can_be_replayed:
            scheduled = self._replay(saved["schedule_steps"])
        else:
            self.schedule.restore(decode(saved["scheduler"]), saved["schedule_steps"], then)
        self._state.load_state_dict(saved, decode)
        for name, group in self._groups().items():
            group.update(fresh[name] | groups.get(name, {}) | {key: fresh[name][key] for key in edited[name]})
            if scheduled:
                group.update(scheduled[name])
            elif "lr" in edited[name] or name not in then["groups"]:  # keep what plateaus or callbacks have taken off
                like = name if name in then["groups"] else "default"
                if first := then["groups"][like].get("lr"):
                    group["lr"] = groups[like]["lr"] * self._configured[name]["lr"] / first
        if changes:
            log.warning(f"The config has changed since the checkpoint, and the new values apply: {listing(changes)}.")

    def load_added(self, saved: dict[str, Any], decode: Callable[..., Any], names: Mapping[Tensor, str]) -> None:
        """After `load_state_dict` and the callbacks' start: add again what the saved run had added, with its state."""
        parameters, options = {name: each for each, name in names.items()}, decode(saved["groups"])
        for name, added in decode(saved["added"]).items():
            if missing := [parameters[each] for each in added if each in parameters and each not in self.parameters]:
                self.add(name, options[name] | {"params": missing})
        self.follow_groups(names)
        self._state.load_state_dict(saved, decode)
        for name, group in self._groups().items():
            if name not in self._configured:
                group.update(options.get(name, {}))

    def _replay(self, steps: Any) -> Options:
        """The options that the schedule sets, such as `lr`, `initial_lr` and `momentum`, after so many steps."""
        self.schedule.replay(steps)
        scheduled = {}
        for name, now in self._options().items():
            first = self._configured[name]
            keys = {"lr", *_differences(first, now), *now.keys() - first.keys()}
            scheduled[name] = {key: value for key, value in now.items() if key in keys}
        return scheduled


def _gradients(parameters: Mapping[str, nn.Parameter]) -> list[tuple[str, Tensor]]:
    return [(name, stored_values(grad)) for name, each in parameters.items() if (grad := each.grad) is not None]


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in new if key in old and repr(old[key]) != repr(new[key]) and old[key] != new[key]]

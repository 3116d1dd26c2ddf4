"""The optimizer, the tables and the schedule, as one update."""

import contextlib
import copy
import inspect
import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainkit.base import randomness
from trainkit.base.devices import CPU
from trainkit.config.paths import nearest_match, parent, select
from trainkit.config.schema import Config
from trainkit.config.targets import Targets, call
from trainkit.errors import TrainkitError, listing, suggest
from trainkit.tables.group import Tables
from trainkit.trainer.schedules import make_scheduler

log = logging.getLogger(__name__)


def sample_state(
    make: Callable[..., Any], device: torch.device = CPU, options: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """The state that an optimizer keeps for an 8 x 8 parameter, if it can be stepped alone."""
    for sparse in (False, True):
        with contextlib.suppress(Exception), randomness.preserved():
            parameter = nn.Parameter(torch.ones(8, 8, device=device))
            optimizer = make([{**options, "params": [parameter]}])
            parameter.grad = torch.ones_like(parameter).to_sparse(1) if sparse else torch.ones_like(parameter)
            optimizer.step()
            return optimizer.state[parameter]
    return {}


class Optimization:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        model: nn.Module,
        tables: Tables,
        config: Config,
        targets: Targets,
        mode: str,
    ) -> None:
        self.parameters, self.tables, self.table_lr = parameters, tables, config.tables.lr
        self._listed = list(parameters.values())
        self._make = targets.partial(config.optimizer, "optimizer")
        self._groups = _groups(parameters, model, config.param_groups, targets)
        self.optimizer = call(self._make, "optimizer", [dict(group) for group in self._groups.values()])
        for pattern, group in self._groups.items():
            for name in group.keys() - {"params", *self.optimizer.defaults}:
                hint = suggest(name, self.optimizer.defaults, "arguments")
                raise TrainkitError(f"param_groups.{pattern}.{name}: the optimizer takes no such argument. {hint}")
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty

        configured = self._group_options()
        self.scheduler: Any = config.scheduler and make_scheduler(config.scheduler, self.optimizer, targets, mode)
        self.on_plateau = isinstance(self.scheduler, ReduceLROnPlateau)
        self._configured = {"groups": configured, "scheduler": copy.deepcopy(self._scheduler_state())}
        first = self.optimizer.param_groups[0]
        self._full_lr = first.get("max_lr", configured["default"].get("lr"))

    def zero_grad(self) -> None:
        for parameter in self._listed:
            parameter.grad = None
        self.tables.clear()

    def norm(self) -> tuple[Tensor, Tensor | None]:
        """The norm of the dense gradients, and of those of this process's table rows, if any."""
        for parameter in self._listed:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        dense = [_values(parameter.grad) for parameter in self._listed if parameter.grad is not None]
        rows = [use.grad for use in self.tables.merged() if use and use.grad is not None]
        return _norm(dense), _norm(rows) if rows else None

    def step(self, scale: Tensor | None = None, closure: Callable[[], Any] | None = None) -> None:
        """Update with the gradients multiplied by `scale`, and advance the schedule."""
        if scale is not None:
            for device, grads in _by_device(
                [_values(each.grad) for each in self._listed if each.grad is not None]
            ).items():
                torch._foreach_mul_(grads, scale.to(device))
        self.optimizer.step(closure) if closure else self.optimizer.step()
        if self.tables.tables:
            self.tables.step(self._table_lr(), scale)
        if self.scheduler and not self.on_plateau:
            self.scheduler.step()

    def _table_lr(self) -> float:
        """Tables follow the schedule in proportion."""
        if not self.scheduler or not self._full_lr:
            return self.table_lr
        return self.table_lr * float(self.optimizer.param_groups[0]["lr"] / self._full_lr)

    def rates(self) -> dict[str, float]:
        groups = zip(self._groups, self.optimizer.param_groups, strict=False)
        rates = {
            f"train/lr{'' if name == 'default' else '/' + name}": float(g["lr"])
            for name, g in groups
            if g.get("lr") is not None
        }
        return rates | ({"train/lr/tables": self._table_lr()} if self.tables.tables else {})

    def _group_options(self) -> dict[str, dict[str, Any]]:
        groups = zip(self._groups, self.optimizer.param_groups, strict=False)
        return {name: {key: value for key, value in group.items() if key != "params"} for name, group in groups}

    def _scheduler_state(self) -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # LambdaLR's reminder to save the optimizer too
            return self.scheduler.state_dict() if self.scheduler else {}

    def kinds(self) -> dict[str, Any]:
        return {
            "optimizer": type(self.optimizer).__name__,
            "scheduler": self.scheduler and type(self.scheduler).__name__,
        }

    def state_dict(self) -> dict[str, Any]:
        state = {
            name: self.optimizer.state[each] for name, each in self.parameters.items() if each in self.optimizer.state
        }
        return {
            "state": state,
            "groups": self._group_options(),
            "scheduler": self._scheduler_state(),
            "configured": self._configured,
        }

    def load_state_dict(self, saved: dict[str, Any], decode: Callable[[Any], Any]) -> None:
        """`saved` is still encoded, so that only one parameter's state at a time passes through the host."""
        for group in self._groups.values():
            samples: dict[torch.device, dict[str, Any]] = {}
            own = set(group["params"])
            for name, parameter in self.parameters.items():
                if parameter in own and name in saved["state"]:
                    if parameter.device not in samples:
                        samples[parameter.device] = sample_state(self._make, parameter.device, group)
                    like = samples[parameter.device]
                    self.optimizer.state[parameter] = {
                        key: value.to(getattr(like.get(key), "device", parameter.device))
                        if isinstance(value, Tensor)
                        else value
                        for key, value in decode(saved["state"][name]).items()
                    }
        self._restore_settings(*(decode(saved[key]) for key in ("groups", "scheduler", "configured")))

    def _restore_settings(self, groups: dict[str, Any], scheduler: dict[str, Any], then: dict[str, Any]) -> None:
        """Carry on from the saved values, except where the config has been changed since."""
        changed = []
        for name, group in zip(self._groups, self.optimizer.param_groups, strict=False):
            old, new = then["groups"].get(name, {}), self._configured["groups"][name]
            edited = [key for key in old.keys() & new.keys() if old[key] != new[key]]
            kept = [key for key in ("initial_lr", "max_lr", "min_lr") if "lr" in edited]
            group.update({key: value for key, value in groups.get(name, {}).items() if key not in (*edited, *kept)})
            if "lr" in edited and old["lr"]:
                group["lr"] = groups[name]["lr"] * new["lr"] / old["lr"]
            changed += [f"{key} ({old[key]} to {new[key]})" for key in edited]
        if self.scheduler:
            now = self._configured["scheduler"]
            edited = [
                key for key in scheduler if key in now and key != "_last_lr" and then["scheduler"].get(key) != now[key]
            ]
            self.scheduler.load_state_dict(scheduler | {key: now[key] for key in edited})
            changed += [f"the scheduler's {key}" for key in edited]
        if changed:
            log.warning(f"The config has changed since the checkpoint, and the new values apply: {listing(changed)}.")


def _groups(
    parameters: dict[str, nn.Parameter], model: nn.Module, specs: dict[str, Any], targets: Targets
) -> dict[str, dict[str, Any]]:
    """A pattern names modules, or parameters. The deepest match decides, as in a placement."""
    known = [path for path, _ in (*model.named_modules(remove_duplicate=False), *model.named_parameters())]
    groups: dict[str, dict[str, Any]] = {"default": {"params": []}}
    for pattern, options in specs.items():
        select(pattern, known, f"param_groups.{pattern}")
        groups[pattern] = {**targets.value(options, f"param_groups.{pattern}"), "params": []}
    for name, parameter in parameters.items():
        pattern, *rivals = nearest_match(name, specs) or ["default"]
        if rival := next((each for each in rivals if specs[each] != specs[pattern]), None):
            raise TrainkitError(
                f"param_groups.{pattern} and param_groups.{rival} both match {parent(name)}, and disagree. Narrow one."
            )
        groups[pattern]["params"].append(parameter)
    for pattern in (pattern for pattern in specs if not groups[pattern]["params"]):
        log.warning(
            f"param_groups.{pattern} has no effect: its parameters are frozen, tables (see tables.lr) or in deeper "
            "groups."
        )
    return groups


def _values(grad: Tensor) -> Tensor:
    return grad._values() if grad.is_sparse else grad


def _by_device(tensors: list[Tensor]) -> dict[torch.device, list[Tensor]]:
    groups: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.device, []).append(tensor)
    return groups


def _norm(grads: list[Tensor]) -> Tensor:
    """One copy from each device. The parts are put back in order, so that placement cannot change the rounding."""
    if not grads:
        return torch.zeros(())
    groups = _by_device(grads)
    home = next((device for device in groups if device != CPU), CPU)
    stacks = (torch.stack([each.float() for each in torch._foreach_norm(group)]).to(home) for group in groups.values())
    norms = {
        id(grad): norm
        for group, stack in zip(groups.values(), stacks, strict=True)
        for grad, norm in zip(group, stack, strict=True)
    }
    return torch.linalg.vector_norm(torch.stack([norms[id(grad)] for grad in grads]))

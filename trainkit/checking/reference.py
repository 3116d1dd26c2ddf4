"""A second model, in one piece on the CPU, with stock modules and torch's own optimizers."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.assemble.context import Context
from trainkit.assemble.model import build_model
from trainkit.assemble.training import dense_optimizers, trainable
from trainkit.base.devices import CPU
from trainkit.base.memory import lazy_zeros
from trainkit.base.world import World
from trainkit.checkpoint import weights
from trainkit.placement.inputs import unroute
from trainkit.placement.move import move_model
from trainkit.tables import narrowing, setup


class Reference:
    def __init__(self, context: Context) -> None:
        config = self._config = context.config
        built = build_model(context, copy.deepcopy(context.given.get("model")), whole=True)
        unroute(built.model)
        move_model(built.inventory, dict.fromkeys(built.inventory.modules, CPU))
        setup.make_rows(built.tables, config.tables.init_scale, config.seed, World())
        for module in built.tables.values():
            module.sparse = getattr(module, "mode", "") != "max"
        built.set_mode(training=True)
        if context.weights:
            weights.load(built.model, context.weights, {}, strict=context.checkpoint is not None)
        narrowing.widen(module.weight for module in built.tables.values())
        self.model, self.task, self.parameters = built.model, built.task, trainable(built.task)
        tables: set[Any] = {module.weight for module in built.tables.values()}
        self._rules = {
            name: _RowRule(config.tables.optimizer) for name, each in self.parameters.items() if each in tables
        }
        dense = self.task.make_optimizers(tables) or dense_optimizers(context, self.task, tables, "min")
        self._dense = list(dense.values())

    def update(self, gradients: Mapping[str, Tensor]) -> None:
        """Take a step with these gradients. A table's is sparse, with each row once."""
        values = [each.values() if each.is_sparse else each for each in gradients.values()]
        if self._config.trainer.clip_norm:
            factor = (self._config.trainer.clip_norm / (nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1)
            for each in values:
                each.mul_(factor)
        for name, parameter in self.parameters.items():
            parameter.grad = gradients.get(name)
        for dense in self._dense:
            dense.optimizer.step()
        for name in self._rules.keys() & gradients.keys():
            self._rules[name].step(
                self.parameters[name], gradients[name], self._config.tables.lr * self._dense[0].factor()
            )
        for dense in self._dense:
            dense.advance()


class _RowRule:
    """Steps only the rows in use, so that a large table needs no state of its own size."""

    def __init__(self, rule: str) -> None:
        self._rule, self._steps = rule, 0
        self._state: dict[str, Tensor] = {}

    @torch.no_grad()
    def step(self, weight: Tensor, gradient: Tensor, lr: float) -> None:
        ids, grad = gradient.indices()[0], gradient.values()
        rows = nn.Parameter(weight[ids].to(grad.dtype))
        names = {"sgd": (), "adam": ("exp_avg", "exp_avg_sq")}.get(self._rule, ("sum",))
        self._state = self._state or {name: lazy_zeros(weight.shape, grad.dtype, huge_pages=False) for name in names}
        state = {name: values[ids] for name, values in self._state.items()}
        if self._rule == "rowwise_adagrad":
            state["sum"] += grad.square().mean(1, keepdim=True)
            rows.sub_(lr * grad / (state["sum"].sqrt() + 1e-8))
        elif lr:
            optimizer = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}
            stock = optimizer[self._rule]([rows], lr=lr)
            stock.state[rows] = state | {
                "step": self._steps if self._rule == "adam" else torch.tensor(self._steps * 1.0)
            }
            rows.grad = grad.to_sparse(1) if self._rule == "adam" else grad
            stock.step()
        self._steps += 1
        weight[ids] = rows.to(weight.dtype)
        for name, values in self._state.items():
            values[ids] = state[name]

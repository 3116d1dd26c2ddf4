"""Undoing what hooks do to the state that a checkpoint holds, where a run calls them a second time."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.shards import division_of, own_rows
from trainkit.internals import pytorch
from trainkit.lightning.state import ModuleState, metrics_rewound

_LARGEST = 1 << 28  # bytes; larger parameters are tables
_SMALL = 1 << 20


class Moment(contextlib.ExitStack):
    """Closing it goes back to the moment: in metrics, the log and small buffers, and in what is added."""

    def __init__(self, state: ModuleState) -> None:
        super().__init__()
        self._state = state
        self.callback(state.log.load_state_dict, state.log.state_dict())
        self.enter_context(metrics_rewound(state.trainer))
        for module in state.trainer.model.modules():
            self._keep(pytorch.buffer_slots(module), list(pytorch.persistent_buffers(module)))

    def add_schedules(self) -> None:
        trainer = self._state.trainer
        holders = [group for each in trainer.optimizers for group in each.param_groups]
        for config in trainer.lr_scheduler_configs:
            holders += map(vars, pytorch.schedulers_within(config.scheduler))
        for holder in holders:
            self._keep(holder, [key for key in holder if key != "params"])

    def add_weights(self) -> None:
        """With their gradients and the optimizers' state. The copy is on the host."""
        trainer, tensors = self._state.trainer, list[Any]()
        for parameter in trainer.model.parameters() if self._state.unstepped else ():
            self.callback(setattr, parameter, "grad", parameter.grad)
            tensors.append(parameter.grad)
        for optimizer in trainer.optimizers:
            self.callback(optimizer.state.update, {key: dict(each) for key, each in optimizer.state.items()})
            tensors += [value for each in optimizer.state.values() for value in each.values()]
        for module in trainer.model.modules():
            tensors += [*map(own_rows, module.parameters(recurse=False)), *pytorch.persistent_buffers(module).values()]
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                self.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
        for tensor in (each for each in tensors if _is_copied(each, _LARGEST)):
            self.callback(_copy_back, tensor, tensor.detach().to("cpu", copy=True))

    def add_own_state(self, with_entries: bool) -> None:
        """The tallies and the callbacks' state, and perhaps what `on_save_checkpoint` adds."""
        tallies, checkpoints = self._state.tallies, self._state.checkpoints
        self.callback(tallies.restore, tallies.state())
        self.callback(checkpoints.load_callback_states, copy.deepcopy(checkpoints.callback_states()))
        if with_entries and (entries := copy.deepcopy(checkpoints.own_entries())):
            self.callback(checkpoints.call_load_hooks, entries)

    def _keep(self, holder: Any, keys: list[Any]) -> None:
        for key in keys:
            value = holder[key]
            self.callback(holder.__setitem__, key, list(value) if type(value) is list else value)
            if _is_copied(value, _SMALL):
                self.callback(_copy_back, value, value.detach().clone())


def _is_copied(value: Any, largest: int) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter) or division_of(value) is not None
    return is_plain and value.layout == torch.strided and value.nbytes <= largest


def _copy_back(tensor: Tensor, values: Tensor) -> None:
    if not tensor.is_inference() and 0 not in tensor.stride():  # an expanded one is a constant, and cannot be written
        tensor.detach().copy_(values)


@contextlib.contextmanager
def groups_kept(optimizer: Any) -> Iterator[None]:
    """The groups that hooks once added come back with the checkpoint, and must not be added again."""
    held, groups = optimizer.param_groups, list(optimizer.param_groups)
    optimizer.add_param_group = lambda group: None
    try:
        yield
    finally:
        del optimizer.add_param_group
        optimizer.param_groups, held[:] = held, groups

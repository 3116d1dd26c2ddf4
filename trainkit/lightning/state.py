"""What a LightningModule keeps besides its weights: its hooks' and callbacks' state, its metrics and its log."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base import randomness
from trainkit.base.nested import map_tensors
from trainkit.base.world import World
from trainkit.checkpoint.reader import Checkpoint
from trainkit.internals import torchmetrics
from trainkit.internals.pytorch import BatchNorm
from trainkit.lightning.callbacks import Listeners
from trainkit.lightning.checkpoints import LightningCheckpoints
from trainkit.lightning.module_log import ModuleLog
from trainkit.lightning.trainer import TrainerProxy

_LARGEST_COPIED = 1 << 28  # bytes; larger parameters are tables


class ModuleState(contextlib.ExitStack):
    def __init__(self, trainer: TrainerProxy, listeners: Listeners, module_log: ModuleLog, world: World) -> None:
        super().__init__()
        self.trainer, self.log, self._model, self._world = trainer, module_log, trainer.model, world
        self.listeners, self._checkpoints = listeners, LightningCheckpoints(trainer, listeners)
        self.begun_epoch: int | None = None  # the last whose start hooks were called; -1 after those of the fit
        self._norms = {path: each for path, each in self._model.named_modules() if isinstance(each, BatchNorm)}
        trainer.save_checkpoint = self._checkpoints.save
        for metric in torchmetrics.metrics_in(self._model).values() if world.size > 1 else ():
            self.callback(setattr, metric, "dist_sync_fn", metric.dist_sync_fn)
            metric.dist_sync_fn = self._gather

    def _gather(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        """Gather from all processes through the host, since one model's metrics may be on several kinds of device."""
        parts = self._world.gather(tensor.cpu())
        return [each.to(tensor.device) for each in parts if each.numel()] or [tensor]

    def state_dict(self) -> dict[str, Any]:
        datamodule, metrics = self.trainer.datamodule, torchmetrics.metrics_in(self._model)
        states = {path: map_tensors(Tensor.cpu, torchmetrics.state_of(each)) for path, each in metrics.items()}
        return {
            "global_step": self.trainer.global_step,
            "begun_epoch": self.begun_epoch,
            "own": {} if self.begun_epoch is None else self._checkpoints.own_entries(),
            "callbacks": self._checkpoints.callback_states(),
            "tracking_norms": {path: each.track_running_stats for path, each in self._norms.items()},
            "datamodule": datamodule.state_dict() if datamodule else {},
            "metrics": self._world.gather(states),
            "journal": self.log.state_dict(),
        }

    def call_load_hooks(self, checkpoint: Checkpoint, resumes: bool) -> None:
        """Give a checkpoint's saved state to the hooks. Every command that starts from one does this."""
        if "lightning" not in checkpoint.state:
            return
        saved = checkpoint.state["lightning"]
        place = {"epoch": checkpoint.state["position"]["epoch"], "global_step": saved["global_step"]}
        if resumes:
            self.trainer.current_epoch, self.trainer.global_step = place.values()
            self.trainer.ckpt_path = str(checkpoint.path)
        if resumes and self.trainer.datamodule and saved["datamodule"]:
            self.trainer.datamodule.load_state_dict(checkpoint.decode(saved["datamodule"]))
        states = checkpoint.decode(saved.get("callbacks", {}))
        self._checkpoints.call_load_hooks(place | {"callbacks": states} | checkpoint.decode(saved["own"]))
        if resumes and self.trainer.training:
            self._checkpoints.load_callback_states(states)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore what only a resume needs. With another number of processes, metric states are dealt out anew."""
        self.log.load_state_dict(saved["journal"])
        self.begun_epoch = saved.get("begun_epoch", -1)
        for path, is_tracking in saved.get("tracking_norms", {}).items():  # finetuning callbacks switch this
            if path in self._norms:
                self._norms[path].track_running_stats = is_tracking
        for path, metric in torchmetrics.metrics_in(self._model).items():
            device = next((each.device for each in metric.metric_state.values() if isinstance(each, Tensor)), None)
            states = [each[path] for each in saved["metrics"][self._world.rank :: self._world.size] if path in each]
            states = map_tensors(lambda each: each.to(device), states)  # noqa: B023 - called at once
            if len(states) == 1:
                torchmetrics.restore(metric, states[0])
            else:
                torchmetrics.combine(metric, states)

    @contextlib.contextmanager
    def rewound(self, devices: list[torch.device]) -> Iterator[None]:
        """Undo what the code inside does to buffers, optimizers, schedulers, metrics, the log and random state."""
        buffers = {each: each.clone() for each in self._model.buffers() if each.layout == torch.strided}
        saved = set(map(id, self._model.state_dict(keep_vars=True).values()))
        holders = [group for each in self.trainer.optimizers for group in each.param_groups]
        holders += [vars(each.scheduler) for each in self.trainer.lr_scheduler_configs]
        contents, logged = [dict(each) for each in holders], self.log.state_dict()
        with randomness.preserved(devices), metrics_rewound(self._model), contextlib.ExitStack() as stack:
            for optimizer in self.trainer.optimizers:
                stack.enter_context(_groups_kept(optimizer))
            yield
        for buffer, values in buffers.items():
            if id(buffer) in saved:
                buffer.detach().copy_(values)
        for holder, content in zip(holders, contents, strict=True):
            holder.update(content)
        self.log.load_state_dict(logged)

    @contextlib.contextmanager
    def epoch_rewound(self, epoch: int) -> Iterator[None]:
        """Undo what the code inside does to parameters and to the callbacks' state, and give loggers nothing."""
        parameters = list(self._model.parameters())
        values = {each: each.detach().to("cpu", copy=True) for each in parameters if _is_copied(each)}
        # Checkpoints without `begun_epoch` do not say what was frozen, so there the hooks must.
        flags = {each: each.requires_grad for each in parameters if self.begun_epoch == epoch}
        states = copy.deepcopy(self._checkpoints.callback_states())
        with warnings.catch_warnings(), self.trainer.loggers_muted():
            warnings.simplefilter("ignore")  # that the optimizer has the parameters already
            yield
        self._checkpoints.load_callback_states(states)
        for parameter, saved in values.items():
            parameter.detach().copy_(saved)
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)


def _is_copied(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and parameter.layout == torch.strided and parameter.nbytes <= _LARGEST_COPIED


@contextlib.contextmanager
def _groups_kept(optimizer: Any) -> Iterator[None]:
    """The groups that hooks once added come back with the checkpoint, and must not be added again."""
    held, groups = optimizer.param_groups, list(optimizer.param_groups)
    optimizer.add_param_group = lambda group: None
    try:
        yield
    finally:
        del optimizer.add_param_group
        optimizer.param_groups, held[:] = held, groups


@contextlib.contextmanager
def metrics_rewound(model: nn.Module) -> Iterator[None]:
    def copied(value: Any) -> Any:
        return list(value) if isinstance(value, list) else value.clone()

    states = [(each, *torchmetrics.state_of(each)) for each in torchmetrics.metrics_in(model).values()]
    states = [(each, count, {name: copied(value) for name, value in state.items()}) for each, count, state in states]
    yield
    for metric, count, state in states:
        torchmetrics.restore(metric, (count, state))

"""What a LightningModule keeps besides its weights: its own entries in a checkpoint, its metrics and its log."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base import randomness
from trainkit.base.nested import map_tensors
from trainkit.base.world import World
from trainkit.checkpoint.reader import Checkpoint
from trainkit.internals import torchmetrics
from trainkit.lightning import hooks
from trainkit.lightning.module_log import ModuleLog
from trainkit.lightning.trainer import TrainerProxy

log = logging.getLogger(__name__)


class ModuleState(contextlib.ExitStack):
    def __init__(self, trainer: TrainerProxy, module_log: ModuleLog, world: World) -> None:
        super().__init__()
        self.trainer, self.log, self._model, self._world = trainer, module_log, trainer.model, world
        self.overridden = hooks.overridden(self._model)
        self.has_begun = self._has_warned = False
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
            "own": self._own_entries() if self.has_begun and "on_save_checkpoint" in self.overridden else {},
            "datamodule": datamodule.state_dict() if datamodule else {},
            "metrics": self._world.gather(states),
            "journal": self.log.state_dict(),
        }

    def _lightning_checkpoint(self) -> dict[str, Any]:
        return {
            "epoch": self.trainer.current_epoch,
            "global_step": self.trainer.global_step,
            "state_dict": self._model.state_dict(keep_vars=True),
            "hyper_parameters": dict(self._model.hparams),
        }

    def _own_entries(self) -> dict[str, Any]:
        given = self._lightning_checkpoint()
        checkpoint = given | {"state_dict": dict(given["state_dict"])}
        self._model.on_save_checkpoint(checkpoint)
        self._warn_if_edited(given, checkpoint, "on_save_checkpoint")
        return {key: each for key, each in checkpoint.items() if key not in given}

    def _warn_if_edited(self, given: dict[str, Any], returned: dict[str, Any], hook: str) -> None:
        before, after = ({name: id(t) for name, t in each.get("state_dict", {}).items()} for each in (given, returned))
        if before != after and not self._has_warned:
            self._has_warned = True
            log.warning(f"{hook} changes the state_dict, to no effect: a checkpoint holds all weights, as they are.")

    def call_load_hooks(self, checkpoint: Checkpoint, resumes: bool) -> None:
        """Give a checkpoint's saved state to the module's hooks. Every command that starts from one does this."""
        if "lightning" not in checkpoint.state:
            return
        saved = checkpoint.state["lightning"]
        place = {"epoch": checkpoint.state["position"]["epoch"], "global_step": saved["global_step"]}
        if resumes:
            self.trainer.current_epoch, self.trainer.global_step = place.values()
        if resumes and self.trainer.datamodule and saved["datamodule"]:
            self.trainer.datamodule.load_state_dict(checkpoint.decode(saved["datamodule"]))
        if "on_load_checkpoint" in self.overridden:
            given = self._lightning_checkpoint() | place
            returned = given | {"state_dict": dict(given["state_dict"])} | checkpoint.decode(saved["own"])
            self._model.on_load_checkpoint(returned)
            self._warn_if_edited(given, returned, "on_load_checkpoint")

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore what only a resume needs. With another number of processes, metric states are dealt out anew."""
        self.log.load_state_dict(saved["journal"])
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
        """Undo what the code inside does to buffers, learning rates, schedulers, metrics, the log and random state."""
        buffers = {each: each.clone() for each in self._model.buffers() if each.layout == torch.strided}
        saved = set(map(id, self._model.state_dict(keep_vars=True).values()))
        holders = [group for each in self.trainer.optimizers for group in each.param_groups]
        holders += [vars(each.scheduler) for each in self.trainer.lr_scheduler_configs]
        contents, logged = [dict(each) for each in holders], self.log.state_dict()
        with randomness.preserved(devices), metrics_rewound(self._model):
            yield
        for buffer, values in buffers.items():
            if id(buffer) in saved:
                buffer.detach().copy_(values)
        for holder, content in zip(holders, contents, strict=True):
            holder.update(content)
        self.log.load_state_dict(logged)


@contextlib.contextmanager
def metrics_rewound(model: nn.Module) -> Iterator[None]:
    def copied(value: Any) -> Any:
        return list(value) if isinstance(value, list) else value.clone()

    states = [(each, *torchmetrics.state_of(each)) for each in torchmetrics.metrics_in(model).values()]
    states = [(each, count, {name: copied(value) for name, value in state.items()}) for each, count, state in states]
    yield
    for metric, count, state in states:
        torchmetrics.restore(metric, (count, state))

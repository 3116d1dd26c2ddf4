"""What a LightningModule keeps besides its weights: its hooks' and callbacks' state, its metrics and its log."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from trainkit.base.nested import map_tensors
from trainkit.base.world import World
from trainkit.checkpoint.reader import Checkpoint
from trainkit.internals import torchmetrics
from trainkit.internals.pytorch import BatchNorm
from trainkit.lightning.callbacks import Listeners
from trainkit.lightning.checkpoints import LightningCheckpoints
from trainkit.lightning.marks import within
from trainkit.lightning.module_log import ModuleLog
from trainkit.lightning.tallies import Tallies
from trainkit.lightning.trainer import TrainerProxy


class ModuleState(contextlib.ExitStack):
    def __init__(self, trainer: TrainerProxy, listeners: Listeners, module_log: ModuleLog, world: World) -> None:
        super().__init__()
        self.trainer, self.log, self._model, self._world = trainer, module_log, trainer.model, world
        self.listeners, self.checkpoints = listeners, LightningCheckpoints(trainer, listeners)
        self.begun_epoch: int | None = None  # the last whose start hooks were called; -1 after those of the fit
        self.tallies = Tallies(trainer)
        self._resumed: dict[str, Any] = {}  # this process's tallies, and the modes, until the start hooks have run
        self._checkpoint: Checkpoint | None = None  # likewise
        self._first_modes: dict[str, bool] = {}  # of the modules, after the start hooks of the fit
        self.unstepped: set[Any] = set()  # under manual optimization, the optimizers that a backward pass has followed
        self._norms = {path: each for path, each in self._model.named_modules() if isinstance(each, BatchNorm)}
        trainer.save_checkpoint = self.checkpoints.save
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
            "own": {} if self.begun_epoch is None else self.checkpoints.own_entries(),
            "callbacks": {} if self.begun_epoch is None else self.checkpoints.callback_states(),
            "tracking_norms": {path: each.track_running_stats for path, each in self._norms.items()},
            "datamodule": datamodule.state_dict() if datamodule else {},
            "metrics": self._world.gather(states),
            "journal": self.log.state_dict(),
            "tallies": self._world.gather(self.tallies.state()),
            "modes": dict(sorted(self._modes().items() - self._first_modes.items())),
            "gradients": self._unapplied_gradients(),
        }

    def call_load_hooks(self, checkpoint: Checkpoint, resumes: bool) -> None:
        """Give a checkpoint's saved state to the hooks. Every command that starts from one does this."""
        if "lightning" not in checkpoint.state:
            return
        saved = checkpoint.state["lightning"]
        if resumes:
            self.trainer.current_epoch, self.trainer.global_step = _place_of(checkpoint).values()
            self.trainer.ckpt_path, self._checkpoint = str(checkpoint.path), checkpoint
        if resumes and self.trainer.datamodule and saved["datamodule"]:
            self.trainer.datamodule.load_state_dict(checkpoint.decode(saved["datamodule"]))
        self._give_own_state(checkpoint, to_callbacks=resumes and self.trainer.training)

    def _give_own_state(self, checkpoint: Checkpoint, to_callbacks: bool) -> None:
        saved = checkpoint.state["lightning"]
        states = checkpoint.decode(saved.get("callbacks", {}))
        self.checkpoints.call_load_hooks(
            _place_of(checkpoint) | {"callbacks": states} | checkpoint.decode(saved["own"])
        )
        if to_callbacks:
            self.checkpoints.load_callback_states(states)

    def after_start_hooks(self, are_users: bool) -> None:
        """Those of the fit. In a resumed run, the saved state then takes the place of what they have made."""
        if self._checkpoint and are_users:
            self._give_own_state(self._checkpoint, to_callbacks=True)
        self.tallies.restore(self._resumed.get("tallies", {}))
        modes, self._resumed, self._checkpoint = self._resumed.get("modes", {}), {}, None
        self._first_modes = {path: each for path, each in self._modes().items() if path not in modes}
        for path, module in self._model.named_modules():
            module.training = modes.get(path, module.training)

    def _modes(self) -> dict[str, bool]:
        return {path: each.training for path, each in self._model.named_modules()}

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
        tallies = saved.get("tallies", [{}])
        self._resumed = {"tallies": tallies[self._world.rank % len(tallies)], "modes": saved.get("modes", {})}
        for name, gradient in saved.get("gradients", {}).items():
            parameter = self._model.get_parameter(name)
            parameter.grad = gradient.to(parameter.device)
        self.unstepped = set(self.trainer.optimizers) if saved.get("gradients") else set()

    def _unapplied_gradients(self) -> dict[str, Tensor]:
        held = {each for optimizer in self.unstepped for group in optimizer.param_groups for each in group["params"]}
        named = self._model.named_parameters()
        return {name: each.grad for name, each in named if each in held and each.grad is not None}


def _place_of(checkpoint: Checkpoint) -> dict[str, int]:
    return {"epoch": checkpoint.state["position"]["epoch"], "global_step": checkpoint.state["lightning"]["global_step"]}


@contextlib.contextmanager
def metrics_rewound(trainer: TrainerProxy) -> Iterator[None]:
    """Those of the module and its callbacks, also in plain dicts and lists."""

    def copied(value: Any) -> Any:
        return list(value) if isinstance(value, list) else value.clone()

    attributes = (each for holder in (trainer.model, *trainer.callbacks) for each in vars(holder).values())
    held = [each for value in attributes for each in within(value, 2) if isinstance(each, nn.Module)]
    metrics = torchmetrics.metrics_in(nn.ModuleList([trainer.model, *held]))
    states = [(each, *torchmetrics.state_of(each)) for each in metrics.values()]
    states = [(each, count, {name: copied(value) for name, value in state.items()}) for each, count, state in states]
    yield
    for metric, count, state in states:
        torchmetrics.restore(metric, (count, state))

"""A checkpoint as Lightning's hooks see it, and as its ModelCheckpoint writes it."""

import copy
import importlib
from typing import Any

from torch import Tensor

from trainkit.base.nested import map_tensors
from trainkit.errors import TrainkitError, listing
from trainkit.internals.lightning import hyperparameters_name
from trainkit.lightning.callbacks import Listeners, overrides
from trainkit.lightning.hooks import is_a
from trainkit.lightning.trainer import TrainerProxy


class LightningCheckpoints:
    def __init__(self, trainer: TrainerProxy, listeners: Listeners) -> None:
        self._trainer, self._model, self._listeners = trainer, trainer.model, listeners

    def callback_states(self) -> dict[str, Any]:
        states = {
            each.state_key: each.state_dict() for each in self._trainer.callbacks if overrides(each, "state_dict")
        }
        return {key: state for key, state in states.items() if state}

    def load_callback_states(self, states: dict[str, Any]) -> None:
        for callback in self._trainer.callbacks:
            if callback.state_key in states:
                own = {"patience": callback.patience} if is_a(callback, "EarlyStopping") else {}  # it is a setting
                callback.load_state_dict(copy.deepcopy(states[callback.state_key]) | own)

    def _standard(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": importlib.import_module(trainer.package).__version__,
            "state_dict": self._model.state_dict(keep_vars=True),
            "callbacks": self.callback_states(),
            "optimizer_states": [each.state_dict() for each in trainer.optimizers],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "hyper_parameters": dict(self._model.hparams),
        }

    def own_entries(self) -> dict[str, Any]:
        """What the `on_save_checkpoint` hooks add. Weights that they take out are saved all the same."""
        if not self._listeners.have("on_save_checkpoint"):
            return {}
        standard = self._standard()
        checkpoint = standard | {"state_dict": dict(standard["state_dict"])}
        self._listeners.call("on_save_checkpoint", checkpoint)
        if changed := _changed_weights(standard, checkpoint):
            raise TrainkitError(
                f"on_save_checkpoint puts other values into the state_dict ({listing(changed)}), but a checkpoint "
                "holds the weights as they are. Save yours under a key of their own, or set trainer.ema for an average."
            )
        return {key: each for key, each in checkpoint.items() if key not in standard}

    def call_load_hooks(self, entries: dict[str, Any]) -> None:
        """Call the `on_load_checkpoint` hooks, and load any weights that they replace."""
        if not self._listeners.have("on_load_checkpoint"):
            return
        standard = self._standard()
        checkpoint = standard | {"state_dict": dict(standard["state_dict"])} | entries
        self._listeners.call("on_load_checkpoint", checkpoint)
        self._model.load_state_dict(_changed_weights(standard, checkpoint), strict=False)

    def save(self, filepath: Any, weights_only: bool | None = None, storage_options: Any = None) -> None:
        """`trainer.save_checkpoint`: a file for `load_from_checkpoint`. Every process calls this."""
        checkpoint = self._standard() | {"hparams_name": hyperparameters_name(self._model)}
        for key in ("callbacks", "optimizer_states", "lr_schedulers") if weights_only else ():
            del checkpoint[key]
        self._listeners.call("on_save_checkpoint", checkpoint)
        if self._trainer.is_global_zero:
            writer = importlib.import_module(f"{self._trainer.package}.plugins.io").TorchCheckpointIO()
            writer.save_checkpoint(map_tensors(_on_host, checkpoint), filepath, storage_options)


def _changed_weights(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    weights = after.get("state_dict", {})
    return {name: each for name, each in weights.items() if each is not before["state_dict"].get(name)}


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu()

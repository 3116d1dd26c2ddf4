"""A LightningModule's step methods as a task, and the methods of Lightning's that we replace."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from trainkit.base import norms
from trainkit.base.nested import map_tensors
from trainkit.base.world import World
from trainkit.checkpoint.reader import Checkpoint
from trainkit.config.schema import Config
from trainkit.config.targets import Targets
from trainkit.engine.dense import DenseOptimizer
from trainkit.errors import TrainkitError
from trainkit.internals import torchmetrics
from trainkit.internals.lightning import trainer_of
from trainkit.lightning import hooks
from trainkit.lightning.module_log import ModuleLog
from trainkit.lightning.optimizers import OptimizerProxy, configure, own_optimizers
from trainkit.lightning.stages import StageHooks
from trainkit.lightning.state import ModuleState
from trainkit.lightning.trainer import LoaderTrainerProxy, TrainerProxy
from trainkit.tasks import weighting
from trainkit.tasks.inputs import Inputs
from trainkit.tasks.task import PlacedModel, Result, Task, as_loss, pick, pick_output

log = logging.getLogger(__name__)
_REPLACED = "log", "optimizers", "manual_backward", "clip_gradients", "all_gather"


class ManualUpdates(Protocol):
    """What the module's `manual_backward` and `optimizers` need of the manual step."""

    def backward(self, loss: Tensor, *arguments: Any, **keywords: Any) -> None: ...

    def proxy_for(self, optimizer: Any) -> OptimizerProxy: ...


class LightningTask(Task):
    model: Any
    callbacks: Mapping[str, StageHooks]
    has_scalars = logs_any_name = True

    def __init__(self, config: Config, targets: Targets, trainer: TrainerProxy, world: World) -> None:
        self.model, self.trainer, self.config, self._world = trainer.model, trainer, config, world
        self.overridden = hooks.overridden(self.model)
        self.log = ModuleLog(self.model, world, trainer.callback_metrics, config.trainer.monitor)
        self.callbacks, self.predicts_from_all_fields = {}, config.task.inputs is None
        self.weighting = weighting.configured(config.task, targets) or weighting.Weighting(assumes_rows=True)
        self.manual: ManualUpdates | None = None  # none in a probe, where nothing is updated
        self.returned = None  # by the last training_step
        self._inputs = Inputs(config.task, self.model, passes_target=False)
        self._losses: list[Tensor] = []  # given to manual_backward
        self._is_in_step, self._probed_stage = False, ""
        of_data = hooks.overridden(trainer.datamodule)  # as in Lightning, these come before the module's
        self._transfers = [
            (trainer.datamodule if name in of_data else self.model, name)
            for name in hooks.TRANSFERS
            if name in of_data | self.overridden
        ]
        self._has_optimizers = self._uses_configure_optimizers()
        hooks.warn_of_uncalled(self.model, hooks.CALLED)
        if config.task.sample_weight is not None or (config.task.inputs is not None and config.command != "predict"):
            raise TrainkitError(
                "task.inputs and task.sample_weight have no use here, since the module's step methods take the whole "
                "batch. Remove them."
            )

    @property
    def is_manual(self) -> bool:  # type: ignore[override]
        return not self.model.automatic_optimization

    def _uses_configure_optimizers(self) -> bool:
        config, name = self.config, type(self.model).__name__
        if "configure_optimizers" not in self.overridden or config.command not in ("train", "plan", "check"):
            return False
        if config.optimizer != Config().optimizer or config.optimizers:
            log.warning(f"The config names an optimizer, so {name}.configure_optimizers is not used.")
            return False
        if config.scheduler or config.param_groups:
            raise TrainkitError(
                f"scheduler and param_groups belong to the key optimizer, but {name} makes its own. Set them in its "
                "configure_optimizers, or set optimizer too."
            )
        return True

    @contextlib.contextmanager
    def attached(self) -> Iterator["LightningTask"]:
        """Attach the module for the block. Afterwards it is as it was, and Lightning's own Trainer can take it."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.trainer.close)
            for module in filter(hooks.is_module, self.model.modules()):
                stack.callback(setattr, module, "trainer", trainer_of(module))
                module.trainer = self.trainer
                for name in _REPLACED:
                    vars(module)[name] = self.log.add if name == "log" else getattr(self, name)
                    stack.callback(vars(module).pop, name)
            if self.trainer.datamodule:
                self.trainer.datamodule.trainer = LoaderTrainerProxy(self.trainer)
            yield self

    @contextlib.contextmanager
    def placed(self, engine: PlacedModel, checkpoint: Checkpoint | None, resumes: bool) -> Iterator[None]:
        self.trainer.is_probed = False
        with ModuleState(self.trainer, self.log, self._world) as state:
            self.callbacks = {"lightning": StageHooks(state, engine)}
            if checkpoint:
                with engine.callback_context():
                    state.call_load_hooks(checkpoint, resumes)
            yield

    def make_optimizers(self, tables: Collection[Tensor]) -> dict[str, DenseOptimizer]:
        return own_optimizers(self.trainer, tables) if self._has_optimizers else {}

    def __call__(self, fields: Any) -> Result:
        if self.trainer.is_probed:
            self._prepare_for_probe()
        stage, self._losses = self.trainer.stage, []
        returned = self._step(stage, fields)
        named = returned if isinstance(returned, Mapping) else {}
        loss = named.get("loss", named.get(f"{stage}_loss")) if named else returned
        if stage == "train" and not self.is_manual and returned is not None:
            loss = as_loss(loss, "training_step")
        elif not isinstance(loss, Tensor) or loss.numel() != 1:
            loss = sum(self._losses[1:], self._losses[0]) if self._losses else None
        task = self.config.task
        output = named.get("output", named.get("preds")) if task.output is None else pick_output(returned, task.output)
        target = named.get("target") if task.target is None else pick(fields, task.target, "task.target")
        return Result(torch.zeros(()) if loss is None else loss.view(()), output, target, named, {}, loss is not None)

    def predict(self, fields: Any) -> Any:
        self.model.trainer, self.trainer.stage = self.trainer, "predict"
        output = pick_output(self._step("predict", fields), self.config.task.output)
        return {f"output_{index}": each for index, each in enumerate(output)} if isinstance(output, tuple) else output

    def directed_metrics(self) -> dict[str, Any]:
        """The module's metrics that say which way is better, by their paths, which are usually their logged names."""
        metrics = torchmetrics.metrics_in(self.model)
        return {path: each for path, each in metrics.items() if each.higher_is_better is not None}

    def _prepare_for_probe(self) -> None:
        """Make a probe look to the module's steps like a run that has begun."""
        trainer = self.trainer
        self.model.trainer = trainer  # pickling drops it
        stages = ["train"] if self.model.training else ["val", "test", "train"]
        trainer.stage = next(each for each in stages if hooks.STEPS[each] in self.overridden)
        if trainer.stage == "train" and not trainer.optimizers:
            if "configure_optimizers" in self.overridden:
                configure(trainer)
            else:
                trainer.optimizers = [torch.optim.SGD(self.model.parameters())]
        if self._probed_stage != trainer.stage:
            self._probed_stage, word = trainer.stage, hooks.WORDS[trainer.stage]
            for name in ("on_fit_start", f"on_{word}_start", f"on_{word}_epoch_start")[trainer.stage != "train" :]:
                getattr(self.model, name)()

    def _step(self, stage: str, batch: Any) -> Any:
        if stage != "train":
            self.trainer.batch_index = self.log.batch = self.batch_info.number
            self.log.rows = self.batch_info.rows
        word, index = hooks.WORDS[stage], self.trainer.batch_index
        for holder, name in self._transfers:
            batch = hooks.call(getattr(holder, name), batch, 0)
        if stage != "train":  # the step calls those of training, once for all micro-batches
            self._hook(f"on_{word}_batch_start", batch, index, 0)
        self._is_in_step = True
        try:
            if hooks.STEPS[stage] in self.overridden:
                returned = hooks.call(getattr(self.model, hooks.STEPS[stage]), batch, index)
            else:
                returned = self._inputs.call_model(batch, has_target=False)
        finally:
            self._is_in_step = False
        if stage != "train":
            self._hook(f"on_{word}_batch_end", returned, batch, index, 0)
        elif "on_train_batch_end" in self.overridden:
            self.returned = map_tensors(Tensor.detach, {"loss": returned} if isinstance(returned, Tensor) else returned)
        return returned

    def _hook(self, name: str, *arguments: Any) -> None:
        if name in self.overridden:
            hooks.call(getattr(self.model, name), *arguments)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        def idle(optimizer: Any) -> OptimizerProxy:
            return OptimizerProxy(optimizer, lambda closure: closure and closure())

        proxies = list(map(self.manual.proxy_for if self.manual else idle, self.trainer.optimizers))
        return proxies[0] if len(proxies) == 1 else proxies

    def manual_backward(self, loss: Tensor, *arguments: Any, **keywords: Any) -> None:
        if not self.is_manual:
            raise TrainkitError("manual_backward is for manual optimization. Set self.automatic_optimization = False.")
        self._losses.append(loss.detach().sum() if self.manual else loss.sum())
        if self.manual:
            self.manual.backward(loss, *arguments, **keywords)

    def clip_gradients(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if self.config.tables.modules:
            raise TrainkitError(
                "self.clip_gradients cannot see the gradients of tables. Use trainer.clip_norm instead."
            )
        limit = gradient_clip_val or self.config.trainer.clip_norm
        grads = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        if limit and gradient_clip_algorithm == "value":
            for grad in grads:
                grad.clamp_(-limit, limit)
        elif limit and grads:
            norms.multiply(grads, (limit / (norms.total_norm(grads) + 1e-6)).clamp(max=1))

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if self._world.size == 1 or self.trainer.is_probed:
            return data
        if self._is_in_step:
            raise TrainkitError(
                "self.all_gather cannot be used in a step, where processes have unequal shares of one batch, or none. "
                "Gather at the epoch's end, or train in one process."
            )
        return self._gathered(data)

    def _gathered(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            return {key: self._gathered(each) for key, each in data.items()}
        if isinstance(data, list | tuple):
            return type(data)(map(self._gathered, data))
        own = torch.as_tensor(data)
        parts = self._world.gather(own.detach().cpu())
        if len({each.shape for each in parts}) > 1:
            raise TrainkitError(
                "self.all_gather got tensors of different shapes, since no sample is repeated to even the processes "
                "out. Collect them in a torchmetrics metric, such as CatMetric."
            )
        return torch.stack(parts).to(own.device)

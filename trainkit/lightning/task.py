"""A LightningModule's step methods as a task, and the methods of Lightning's that we replace."""

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from trainkit.base import norms
from trainkit.base.nested import retuple
from trainkit.base.world import World
from trainkit.checkpoint.reader import Checkpoint
from trainkit.config.schema import Config
from trainkit.config.targets import Targets
from trainkit.data.sources.source import Batch
from trainkit.engine.dense import DenseOptimizer
from trainkit.errors import TrainkitError
from trainkit.internals import torchmetrics
from trainkit.internals.lightning import trainer_of
from trainkit.lightning import callbacks, hooks, loggers, outputs
from trainkit.lightning.batches import Transfer
from trainkit.lightning.module_log import ModuleLog
from trainkit.lightning.optimizers import OptimizerProxy, configure, own_optimizers
from trainkit.lightning.stages import StageHooks
from trainkit.lightning.state import ModuleState, metrics_rewound
from trainkit.lightning.trainer import LoaderTrainerProxy, TrainerProxy
from trainkit.lightning.turns import Turns, can_take_turns
from trainkit.tasks import weighting
from trainkit.tasks.inputs import Inputs
from trainkit.tasks.task import PlacedModel, Result, Task, as_loss, pick, pick_output

log = logging.getLogger(__name__)
_REPLACED = "log", "optimizers", "manual_backward", "clip_gradients", "all_gather"


class ManualUpdates(Protocol):
    """What the module's `manual_backward` and `optimizers` need of the manual step."""

    def backward(self, loss: Tensor, *arguments: Any, **keywords: Any) -> None: ...

    def proxy_for(self, optimizer: Any, is_counted: bool) -> OptimizerProxy: ...


class LightningTask(Task):
    model: Any
    callbacks: Mapping[str, StageHooks]
    has_scalars = logs_any_name = sets_own_modes = True

    def __init__(self, config: Config, targets: Targets, trainer: TrainerProxy, world: World) -> None:
        self.model, self.trainer, self.config, self._world = trainer.model, trainer, config, world
        self.overridden, self.listeners = hooks.overridden(self.model), callbacks.Listeners(trainer)
        self.log = ModuleLog(trainer, world, config.trainer.monitor)
        self.callbacks, self.predicts_from_all_fields = {}, config.task.inputs is None
        self.weighting = weighting.configured(config.task, targets)
        self.manual: ManualUpdates | None = None  # none in a probe, where nothing is updated
        self.returned: list[Any] = []  # by training_step for each micro-batch, if a hook wants that
        self._inputs = Inputs(config.task, self.model, passes_target=False)
        self._losses: list[Tensor] = []  # given to manual_backward
        self._is_in_step, self._probed_stage = False, ""
        self.transfer = Transfer(self.model, trainer.datamodule)
        self.transferred: dict[int, Any] = {}  # the running step's micro-batches, by the id of their fields
        self.made_callbacks: dict[str, Any] = {}  # those of the config that had to be made to tell their kind
        self._turns = Turns(trainer, self.listeners, world)
        self._has_optimizers = self._uses_configure_optimizers()
        hooks.refuse_uncalled(self.model, trains=config.command in ("train", "plan", "check"))
        if config.task.sample_weight is not None or (config.task.inputs is not None and config.command != "predict"):
            raise TrainkitError(
                "task.inputs and task.sample_weight have no use here, since the module's step methods take the whole "
                "batch. Remove them."
            )

    @property
    def is_manual(self) -> bool:  # type: ignore[override]
        return not self.model.automatic_optimization

    @functools.cached_property
    def takes_turns(self) -> bool:
        return can_take_turns(self.trainer)

    @property
    def can_cut_scoring(self) -> bool:  # type: ignore[override]
        return self.listeners.allow_cutting_validation()

    def deal(self, batches: Iterator[Batch], in_lockstep: bool) -> Iterator[Batch]:
        return self._turns.deal(batches, in_lockstep) if self.takes_turns else batches

    def _uses_configure_optimizers(self) -> bool:
        config, name = self.config, type(self.model).__name__
        if "configure_optimizers" not in self.overridden or config.command not in ("train", "plan", "check"):
            return False
        if config.optimizer != Config().optimizer or config.optimizers:
            log.warning(
                f"The config names an optimizer, so {name}.configure_optimizers is not used, nor are its schedulers. "
                "To use them, leave out `optimizer` and `optimizers`."
            )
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
            stack.enter_context(loggers.opened(self.trainer))
            for module in filter(hooks.is_module, self.model.modules()):
                stack.callback(setattr, module, "trainer", trainer_of(module))
                module.trainer = self.trainer
                for name in _REPLACED:
                    vars(module)[name] = self.log.add if name == "log" else getattr(self, name)
                    stack.callback(vars(module).pop, name)
            if self.trainer.datamodule:
                self.trainer.datamodule.trainer = LoaderTrainerProxy(self.trainer)
            for callback in self.trainer.callbacks:
                for name in ("log", "log_dict"):
                    vars(callback)[name] = getattr(self.model, name)
                    stack.callback(vars(callback).pop, name, None)
            yield self

    @contextlib.contextmanager
    def placed(self, engine: PlacedModel, checkpoint: Checkpoint | None, resumes: bool) -> Iterator[None]:
        self.trainer.is_probed, self.log.scores_alike = False, self.takes_turns and self._turns.expects_one_process
        device, moments = (
            self.model.device,
            [f"on_{word}_batch_{end}" for word in hooks.WORDS.values() for end in ("start", "end")],
        )
        is_seen = self.transfer.has_hooks or self.listeners.have(*moments)
        self.transfer.moves = device.type != "cpu" and (
            is_seen or all(each.device == device for each in self.model.parameters())
        )
        with ModuleState(self.trainer, self.listeners, self.log, self._world) as state:
            if self._world.size > 1 or self.config.trainer.micro_batches > 1:
                state.enter_context(self.log.split.following_metrics())
            self.callbacks = {"lightning": StageHooks(state, engine, functools.partial(self._end_batches, engine))}
            if checkpoint:
                with engine.callback_context():
                    state.call_load_hooks(checkpoint, resumes)
            try:
                yield
            except BaseException as error:
                self.trainer.interrupted = True
                self.listeners.call_callbacks("on_exception", error)
                if "on_exception" in hooks.overridden(self.trainer.datamodule):
                    self.trainer.datamodule.on_exception(error)
                raise

    def _end_batches(self, engine: PlacedModel) -> None:
        if self._shares_scored_batches:
            with engine.routed():
                self.log.settle()

    @property
    def _shares_scored_batches(self) -> bool:
        return self._world.size > 1 and not (self.takes_turns or self.trainer.predicting or self.trainer.is_probed)

    def make_optimizers(self, tables: Collection[Tensor]) -> dict[str, DenseOptimizer]:
        return own_optimizers(self.trainer, tables) if self._has_optimizers else {}

    def __call__(self, fields: Any) -> Result:
        if self.trainer.is_probed:
            self.prepare_for_probe()
        stage, self._losses = self.trainer.stage, []
        is_padding = (self.log.rows if stage == "train" else self.batch_info.rows) == 0  # rows that count for nothing
        with metrics_rewound(self.trainer) if is_padding else contextlib.nullcontext():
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
        """The module's metrics by their paths. After a validation step in a probe, also by all names that it logs."""
        if self._probed_stage:
            self.log.rows = None
            with contextlib.suppress(Exception):  # it may need more than one batch
                self.log.read_epoch(self.trainer.stage)
                self.listeners.call("on_validation_epoch_end")
        named = {
            path: each
            for path, each in torchmetrics.metrics_in(self.model).items()
            if each.higher_is_better is not None
        }
        return named | {
            name: named.get(name) if each is None else each for name, each in (self.log.origins or {}).items()
        }

    def prepare_for_probe(self) -> None:
        """Make a probe look to the module's steps like a run that has begun."""
        if self.config.command == "predict":
            return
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
            self.log.origins = {}
            self._probed_stage, word = trainer.stage, hooks.WORDS[trainer.stage]
            for name in ("on_fit_start", f"on_{word}_start", f"on_{word}_epoch_start")[trainer.stage != "train" :]:
                getattr(self.model, name)()

    def _step(self, stage: str, batch: Any) -> Any:
        if stage == "train":
            batch = self.transferred[id(batch)] if id(batch) in self.transferred else self._transferred(batch)
            returned = self._call_step(stage, batch)
            if self.listeners.have("on_train_batch_end") and not self.trainer.is_probed:
                self.returned.append(outputs.noted(returned, self.log.split))
            return returned
        is_turn = stage != "predict" and not self.trainer.is_probed and self.takes_turns
        self.trainer.batch_index = self.log.batch = number = self._turns.index if is_turn else self.batch_info.number
        self.log.rows = self.batch_info.rows
        if self.log.rows == 0 and not (is_turn and self._turns.is_anothers):  # padding, which no batch hook sees
            return self._call_step(stage, self._transferred(batch))
        if not self._shares_scored_batches:
            return self._scoring_step(stage, batch)
        rows = self.log.rows or 0
        with self.log.split.part(number, rows, rows):
            return self._scoring_step(stage, batch)

    def _scoring_step(self, stage: str, batch: Any) -> Any:
        word, index, batch = hooks.WORDS[stage], self.trainer.batch_index, self._transferred(batch)
        with self._outside_autocast():
            self.listeners.call(f"on_{word}_batch_start", batch, index, 0)
        returned = self._call_step(stage, batch)
        with self._outside_autocast():
            self.listeners.call(f"on_{word}_batch_end", returned, batch, index, 0)
        return returned

    def _transferred(self, batch: Any) -> Any:
        if self.transfer.is_idle:
            return batch
        with self._outside_autocast():
            return self.transfer(batch)

    def _outside_autocast(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if self.config.trainer.precision != "fp32":
            for kind in {"cpu", *(each.device.type for each in self.model.parameters()), self.model.device.type}:
                stack.enter_context(torch.autocast(kind, enabled=False))
        return stack

    def _call_step(self, stage: str, batch: Any) -> Any:
        """As in Lightning, autocast keeps no copies of the weights, which a manual update would leave stale."""
        self._is_in_step, had_cache = True, torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            if hooks.STEPS[stage] in self.overridden:
                return self.listeners.call(hooks.STEPS[stage], batch, self.trainer.batch_index)
            return self._inputs.call_model(batch, has_target=False)
        finally:
            self._is_in_step = False
            torch.set_autocast_cache_enabled(had_cache)

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        def proxy(optimizer: Any) -> OptimizerProxy:
            if self.manual:
                return self.manual.proxy_for(optimizer, is_counted=use_pl_optimizer)
            return OptimizerProxy(optimizer, self._step_outside_manual_optimization)

        proxies = list(map(proxy, self.trainer.optimizers))
        return proxies[0] if len(proxies) == 1 else proxies

    def _step_outside_manual_optimization(self, closure: Any) -> Any:
        if self.trainer.is_probed or self.is_manual:
            return closure and closure()
        raise TrainkitError(
            "The module steps self.optimizers() itself. Set self.automatic_optimization = False, or leave that out."
        )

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
        if self._is_in_step and self._world.size > 1 and not self.trainer.is_probed:
            raise TrainkitError(
                "self.all_gather cannot be used in a step, where processes have unequal shares of one batch, or none. "
                "Gather at the epoch's end, or train in one process."
            )
        return self._gathered(data)

    def _gathered(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            return {key: self._gathered(each) for key, each in data.items()}
        if isinstance(data, list | tuple):
            return (
                retuple(data, list(map(self._gathered, data)))
                if isinstance(data, tuple)
                else list(map(self._gathered, data))
            )
        if isinstance(data, str | None):
            return data
        own = data if isinstance(data, Tensor) else torch.tensor(data, device=self.model.device)
        if self._world.size == 1 or self.trainer.is_probed:
            return own
        parts = self._world.gather(own.detach().cpu())
        if len({each.shape for each in parts}) > 1:
            raise TrainkitError(
                "self.all_gather got tensors of different shapes, since no sample is repeated to even the processes "
                "out. Collect them in a torchmetrics metric, such as CatMetric."
            )
        return torch.stack(parts).to(own.device)

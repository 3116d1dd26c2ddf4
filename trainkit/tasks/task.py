"""What all tasks have in common."""

import abc
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from trainkit.callback import Run
from trainkit.checkpoint.reader import Checkpoint
from trainkit.config.kinds import Key
from trainkit.data.sources.source import Batch
from trainkit.errors import TrainkitError, suggest
from trainkit.tasks.mixing import Mixing
from trainkit.tasks.terms import Terms
from trainkit.tasks.watch import LossWatch
from trainkit.tasks.weighting import Weighting

Stage = Literal["fit", "epoch", "skipped batch", "end of data", "scoring", "cut scoring", "val", "test", "predict"]


class Result(NamedTuple):
    loss: Tensor
    output: Any
    target: Any
    named: Mapping[str, Any] = {}  # all that the step or the model returned by name
    scalars: Mapping[str, Tensor | float] = {}  # to log
    has_loss: bool = True  # a LightningModule's validation_step may give none
    terms: Mapping[str, Terms] = {}  # of "loss" and of the scalars, if the forward pass was watched


class BatchInfo(NamedTuple):
    """What a task may want to know besides its micro-batch's fields."""

    step: int = 0  # that have been taken
    whole: Any = None  # the batch of all processes and micro-batches; None where this part is all of it
    number: int = 0  # this and the next are for scoring and predicting: the batch's, in its split, from 0
    rows: int | None = None  # of the micro-batch


class StageCallback(Protocol):
    """A task's own callback. Every process calls it, before the user's callbacks."""

    def on_stage_start(self, run: Run, stage: Stage, batches_done: int) -> None:
        """`batches_done` is more than 0 where a resumed run enters a stage in its middle."""

    def on_stage_end(self, run: Run, stage: Stage) -> dict[str, float]:
        """Returns the values that the model has logged for the stage."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class PlacedModel(Protocol):
    """What a task may use of the engine."""

    devices: list[torch.device]

    def routed(self) -> contextlib.AbstractContextManager[None]: ...

    def callback_context(self) -> contextlib.AbstractContextManager[None]: ...


class Task(abc.ABC):
    model: nn.Module
    weighting: Weighting
    loss: Any = None  # a function or module outside the model, whose tensors must be placed and trained too
    batch_info = BatchInfo()  # the engine keeps it current
    callbacks: Mapping[str, StageCallback] = {}  # by their keys in a checkpoint; set by `placed`
    needs_whole = False  # it reads `batch_info.whole`
    has_scalars = False  # it may give values to log
    logs_any_name = False  # its callbacks log values whose names only a validation shows
    sets_own_modes = False  # its hooks decide which modules are in eval mode
    can_cut_scoring = True  # a signal need not wait for the end of a validation
    is_manual = False  # it runs its own backward passes and updates
    predicts_from_all_fields = False  # `predict` is given every field that the data has, labels too
    predict_needs_labels = False  # `predict` also computes a loss, so missing labels need placeholders

    @abc.abstractmethod
    def __call__(self, fields: Any) -> Result:
        """The forward pass of a micro-batch."""

    @abc.abstractmethod
    def predict(self, fields: Any) -> Any:
        """The output for fields that may lack the target."""

    def with_loss(self) -> nn.Module:
        """All that has modes, and may hold state of the forward pass."""
        return nn.ModuleList(each for each in (self.model, self.loss) if isinstance(each, nn.Module))

    def modules(self) -> dict[str, nn.Module]:
        """The model's modules and the loss's, each once, by path."""
        paths = {each: path for path, each in self.model.named_modules()}
        if isinstance(self.loss, nn.Module):
            paths |= {each: path for path, each in self.loss.named_modules(prefix="task.loss") if each not in paths}
        return {path: each for each, path in paths.items()}

    def prepare_for_probe(self) -> None:  # noqa: B027 - most tasks have nothing to do
        """Set up what the steps of the model's present mode need. The first step would, but a probe may rewind that."""

    def deal(self, batches: Iterator[Batch], in_lockstep: bool) -> Iterator[Batch]:
        """What this process scores, of the batches that it reads."""
        return batches

    def loss_of(self, output: Any, fields: Any) -> Tensor | None:
        """The loss of an output that was made elsewhere, as by stitching. None if only a forward pass gives one."""
        return None

    def placed(
        self, engine: PlacedModel, checkpoint: Checkpoint | None, resumes: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Entered once the model is on its devices. `checkpoint` is where its weights came from."""
        return contextlib.nullcontext()

    def make_optimizers(self, tables: Collection[Tensor]) -> dict[str, Any]:
        """The model's own `DenseOptimizer`s by name, without `tables`. If there are none, the config's are used."""
        return {}

    def directed_metrics(self) -> dict[str, Any]:
        """The model's own metrics that say which way is better, by the names that `trainer.monitor` may give."""
        return {}


def watched(
    model: nn.Module, rows: int, forward: Callable[..., Result], *arguments: Any, mixing: Mixing | None = None
) -> Result:
    """Run a forward pass, and add what its loss and its scalars are made of."""
    watch = LossWatch(model, rows, mixing)
    result = watch.run(forward, *arguments)
    terms = {name: watch.terms(each) for name, each in result.scalars.items()}
    return result._replace(terms=terms | ({"loss": watch.loss_terms(result.loss)} if result.has_loss else {}))


def concatenate_fields(parts: list[Any]) -> Any:
    """The fields of several micro-batches, as those of one."""
    if len(parts) < 2:
        return next(iter(parts), None)
    first = parts[0]
    if isinstance(first, Mapping):
        return {name: concatenate_fields([part[name] for part in parts]) for name in first}
    if isinstance(first, Tensor) and all(part.shape[1:] == first.shape[1:] for part in parts):
        return torch.cat(parts)
    if isinstance(first, Tensor):
        raise TrainkitError(
            "task.step asks for the whole batch, but its parts are padded to different lengths. "
            "Give those fields a shape under data.fields."
        )
    if isinstance(first, list | tuple) and first and isinstance(first[0], Tensor):
        return [concatenate_fields(list(each)) for each in zip(*parts, strict=True)]
    return [item for part in parts for item in part]


def pick(holder: Any, key: Key | None, setting: str, kind: str = "batch") -> Any:
    """An item or attribute that a config key names."""
    try:
        by_index = isinstance(holder, Mapping) or (isinstance(holder, tuple | list) and isinstance(key, int))
        return holder[key] if by_index else getattr(holder, str(key))
    except (KeyError, IndexError, TypeError, AttributeError):
        known = (
            range(len(holder)) if isinstance(holder, tuple | list) else holder if isinstance(holder, Mapping) else []
        )
        problem = "is not set" if key is None else f"is {key}, which the {kind} does not have"
        raise TrainkitError(f"{setting} {problem}. {suggest(key, known, 'choices')}") from None


def pick_output(returned: Any, key: Key | None) -> Any:
    if key is not None:
        return pick(returned, key, "task.output", "model's output")
    return returned["logits"] if isinstance(returned, Mapping) and "logits" in returned else returned


def as_loss(loss: Any, who: str) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TrainkitError(
            f"{who} must give a loss of one number, but gave {found}. "
            "Set task.loss to one that reduces, such as {_target_: torch.nn.MSELoss}, or return a mapping with `loss`."
        )
    return loss.view(()) if loss.dim() else loss

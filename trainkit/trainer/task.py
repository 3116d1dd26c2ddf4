"""What the model is asked to do with a batch, and how much each piece of a batch counts."""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.config.schema import Key, TaskConfig
from trainkit.config.targets import Targets
from trainkit.data.source import Piece
from trainkit.errors import TrainkitError, listing, suggest

log = logging.getLogger(__name__)
_ELEMENTWISE = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss),
    *(
        F.mse_loss,
        F.l1_loss,
        F.smooth_l1_loss,
        F.huber_loss,
        F.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
    ),
)
_BY_CLASS = nn.CrossEntropyLoss, nn.NLLLoss, F.cross_entropy, F.nll_loss


class Result(NamedTuple):
    loss: Tensor
    output: Any
    target: Any


class Task:
    def __init__(self, config: TaskConfig, targets: Targets, model: nn.Module) -> None:
        self.config, self.model = config, model
        self.step = config.step and targets.function(config.step, "task.step")
        self.loss = config.loss and targets.function(config.loss, "task.loss")
        if self.step and self.loss:
            log.warning("task.step computes the loss, so task.loss is not used. Set task.loss=null to say so.")
            self.loss = None
        self._kind = self.loss.func if isinstance(self.loss, functools.partial) else type(self.loss)
        self._options = (
            self.loss.keywords if isinstance(self.loss, functools.partial) else getattr(self.loss, "__dict__", {})
        )
        self._class_weights: Any = self._options.get("weight", getattr(self.loss, "weight", None))
        self._is_elementwise = self._kind in _ELEMENTWISE
        self._inputs: tuple[list[Key], dict[str, Key]] | None = None
        self._target, self._needs_target = config.target, True

        rule = config.weight
        self.is_sum = rule == "sum" or (rule == "auto" and self._options.get("reduction") == "sum")
        self._weigh: Callable[[Any], Any] | None = (
            None if rule in ("auto", "rows", "sum") else targets.function(rule, "task.weight")
        )
        self._scores_labels = hasattr(type(model), "loss_function") and not self.loss  # a Hugging Face model
        if rule == "auto" and not self.is_sum:
            by_class = isinstance(self.loss, _BY_CLASS[:2]) or self._kind in _BY_CLASS
            self._weigh = self._count_classes if by_class else self._count_labels if self._scores_labels else None
        is_torchs = getattr(self._kind, "__module__", "").startswith("torch.nn")
        self.assumes_rows = rule == "auto" and not (self.is_sum or self._weigh or is_torchs)

    def __call__(self, fields: Any) -> Result:
        if self.step:
            return self._result(self.step(self.model, fields), "task.step", fields)
        returned = self._forward(fields)
        if not self.loss:
            return self._result(returned, "task.loss is not set, so the model", fields)
        output = self._pick(returned)
        target = given = _field(fields, self._target, "task.target")
        if (
            self._is_elementwise
            and isinstance(target, Tensor)
            and (target.shape != output.shape or target.dtype != output.dtype)
        ):
            target = _fitted(target, output)
        elif (
            isinstance(target, list)
            and target
            and isinstance(target[0], str)
            and self._kind.__module__.startswith("torch")
        ):
            raise TrainkitError(f"task.target: {self._target} is text. Set data.fields.{self._target}.category=true.")
        return Result(_scalar(self.loss(output, target), "task.loss"), output, given)

    def predict(self, fields: Any) -> Any:
        self._needs_target = False
        if self.step and self.config.inputs is None:
            return self(fields).output
        return self._pick(self._forward(fields))

    def weight(self, piece: Piece) -> float:
        """What the piece's loss is a mean over. It comes from the batch, which is still on the host."""
        return piece.rows if self._weigh is None else float(self._weigh(piece.fields))

    def shares(self, weights: list[float], total: float) -> list[float]:
        """The part of the whole batch's loss that each piece's loss is. A piece with nothing to count has none."""
        return [weight and (1 if self.is_sum else weight / total) for weight in weights]

    def _count_classes(self, fields: Any) -> float:
        self._inputs = self._inputs or self._bind(fields)
        target = _field(fields, self._target, "task.target")
        if not isinstance(target, Tensor) or target.is_floating_point():  # probabilities
            return len(target)
        counted = target.numpy(force=True) != self._options.get("ignore_index", -100)
        if self._class_weights is None:
            return counted.sum()
        return self._host_class_weights.take(target.numpy(force=True)[counted], mode="clip").sum()

    @functools.cached_property
    def _host_class_weights(self) -> Any:
        return self._class_weights.double().numpy(force=True)

    def _count_labels(self, fields: Any) -> float:
        name = self.config.inputs.get("labels") if isinstance(self.config.inputs, dict) else "labels"
        if name is None or not isinstance(fields, Mapping) or name not in fields:
            return len(next(iter(fields.values() if isinstance(fields, Mapping) else fields)))
        is_causal = any(each.__name__.endswith(("ForCausalLM", "LMHeadModel")) for each in type(self.model).__mro__)
        return int((fields[name][..., 1:] if is_causal else fields[name]).ne(-100).sum())

    def _forward(self, fields: Any) -> Any:
        fields = [fields] if isinstance(fields, Tensor) else fields
        positional, keywords = self._inputs = self._inputs or self._bind(fields)
        return self.model(*[fields[key] for key in positional], **{name: fields[key] for name, key in keywords.items()})

    def _bind(self, fields: Any) -> tuple[list[Key], dict[str, Key]]:
        """Settle once which fields go where. By default, all but the target: by name if forward knows the names."""
        inputs = self.config.inputs
        names: list[Any] = list(fields) if isinstance(fields, Mapping) else list(range(len(fields)))
        if self._target is None and self.loss and not isinstance(fields, Mapping):
            # Samples to predict on may come without their target.
            self._target = names[-1] if self._needs_target or self._misfit(names, {}) else None
        if self._target is not None and self._needs_target:
            _field(fields, self._target, "task.target")
        if inputs is None:
            rest = [name for name in names if name != self._target or not self.loss]
            unpadded = [name for name in rest if not (str(name).endswith("_lengths") and name[:-8] in names)]
            by_name = ({name: name for name in each} for each in (rest, unpadded) if isinstance(fields, Mapping))
            inputs = next((each for each in by_name if not self._misfit([], each)), unpadded)
        bound: tuple[list[Key], dict[str, Key]] = ([], inputs) if isinstance(inputs, dict) else (inputs, {})
        for key in (*bound[0], *bound[1].values()):
            _field(fields, key, "task.inputs")
        if misfit := self._misfit(*bound):
            raise TrainkitError(
                f"task.inputs: the model's forward cannot take the fields {listing(inputs)} ({misfit}). "
                "List them in forward's order, or map its argument names to them."
            )
        return bound

    def _misfit(self, positional: list[Key], keywords: dict[str, Key]) -> str | None:
        try:
            inspect.signature(self.model.forward).bind(*positional, **keywords)
        except TypeError as error:
            return str(error)
        except ValueError:  # TorchScript has no signature
            return "it takes no keywords" if keywords else None
        return None

    def _pick(self, returned: Any) -> Any:
        if self.config.output is not None:
            return _field(returned, self.config.output, "task.output", "model's output")
        if isinstance(returned, Mapping) and "logits" in returned:
            return returned["logits"]
        if isinstance(returned, tuple | Mapping) and getattr(self._kind, "__module__", "").startswith("torch.nn"):
            raise TrainkitError(
                "The model returns several things. Set task.output to the index or key of its prediction."
            )
        return returned

    def _result(self, returned: Any, who: str, fields: Any) -> Result:
        named = returned if isinstance(returned, Mapping) else vars(returned) if hasattr(returned, "loss") else {}
        loss = named.get("loss") if named else returned[0] if isinstance(returned, tuple | list) else returned
        output = named.get("output", named.get("logits")) if self.config.output is None else self._pick(returned)
        target = named.get("target")
        if target is None and self._target is not None and self._needs_target:
            target = _field(fields, self._target, "task.target")
        return Result(_scalar(loss, who), output, target)


def _field(fields: Any, key: Key | None, where: str, holder: str = "batch") -> Any:
    try:
        by_index = isinstance(fields, Mapping) or (isinstance(fields, tuple | list) and isinstance(key, int))
        return fields[key] if by_index else getattr(fields, str(key))
    except (KeyError, IndexError, TypeError, AttributeError):
        known = (
            fields if isinstance(fields, Mapping) else range(len(fields)) if isinstance(fields, tuple | list) else []
        )
        problem = "is not set" if key is None else f"is {key}, which the {holder} does not have"
        raise TrainkitError(f"{where} {problem}. {suggest(key, known, 'choices')}") from None


def _scalar(loss: Any, who: str) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TrainkitError(
            f"{who} must give a loss of one number, but gave {found}. "
            "Set task.loss to one that reduces, such as {_target_: torch.nn.MSELoss}, or return a mapping with `loss`."
        )
    return loss.view(()) if loss.dim() else loss


def _fitted(target: Tensor, output: Tensor) -> Tensor:
    """Torch would broadcast [n] against [n, 1], and quietly learn the mean."""
    if target.squeeze().shape != output.squeeze().shape:
        raise TrainkitError(
            f"task.loss compares an output of shape {list(output.shape)} with a target of shape {list(target.shape)}. "
            "Make the model's last layer, or the target field's shape, match the other."
        )
    return target.view(output.shape).to(torch.promote_types(output.dtype, torch.float32))

"""What each of the losses in `torch.nn.functional` is a mean over."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainkit.tasks.terms import Number

Options = Mapping[str, Any]


def _elements(inputs: Sequence[Tensor], options: Options) -> Number:
    shape = torch.broadcast_shapes(*(each.shape for each in inputs[:2]))
    return inputs[0].shape[0] if options["reduction"] == "batchmean" else math.prod(shape)


def _weighted_elements(inputs: Sequence[Tensor], options: Options) -> Number:
    return _elements(inputs, options) if options.get("weight") is None else options["weight"].detach().sum()


def _vectors(inputs: Sequence[Tensor], options: Options) -> Number:
    return math.prod(inputs[0].shape[:-1])


def _labels(inputs: Sequence[Tensor], options: Options) -> Number:
    scores, target, weights = *inputs[:2], options.get("weight")
    if target.is_floating_point():  # probabilities
        return scores.numel() // scores.shape[min(1, scores.dim() - 1)]
    counts = target != options.get("ignore_index", -100)
    return counts.sum() if weights is None else (weights.detach()[target * counts] * counts).sum()


COUNTS: dict[str, Callable[[Sequence[Tensor], Options], Number]] = {
    **dict.fromkeys(("cross_entropy", "nll_loss"), _labels),
    **dict.fromkeys(("mse_loss", "l1_loss"), _weighted_elements),
    **dict.fromkeys(("smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss", "gaussian_nll_loss"), _elements),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss"), _elements),
    **dict.fromkeys(("hinge_embedding_loss", "margin_ranking_loss"), _elements),
    **dict.fromkeys(("cosine_embedding_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss"), _vectors),
    **dict.fromkeys(("multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss"), _vectors),
    "ctc_loss": lambda inputs, options: math.prod(inputs[0].shape[1:-1]),
}

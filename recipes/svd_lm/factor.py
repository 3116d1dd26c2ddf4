"""Surgery: each chosen linear layer becomes the two factors of its truncated SVD."""

import logging
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)


class LowRank(nn.Module):
    def __init__(self, weight: Tensor, bias: nn.Parameter | None, rank: int) -> None:
        """`weight` is [outputs, inputs]."""
        super().__init__()
        left, values, right = torch.linalg.svd(weight.detach().float(), full_matrices=False)
        roots = values[:rank].sqrt()
        self.down = nn.utils.skip_init(nn.Linear, weight.shape[1], rank, bias=False)
        self.up = nn.utils.skip_init(nn.Linear, rank, weight.shape[0], bias=False)
        self.down.weight = nn.Parameter((roots[:, None] * right[:rank]).to(weight.dtype).contiguous())
        self.up.weight = nn.Parameter((left[:, :rank] * roots).to(weight.dtype).contiguous())
        self.up.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        return self.up(self.down(inputs))


def low_rank(
    model: nn.Module, ratio: float = 0.5, include: Sequence[str] = ("*",), exclude: Sequence[str] = ()
) -> nn.Module:
    """Keep `ratio` of each layer's full rank. Patterns match whole module paths, and here `*` also spans dots.

    A layer whose weight is tied to another's, as a head's often is to the embedding, stays whole: factoring it
    would break the tie and add parameters.
    """
    if not 0 < ratio <= 1:
        raise ValueError(f"ratio is {ratio}, but must be above 0 and at most 1")
    layers = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
    }
    chosen = _matching(layers, include).keys() - _matching(layers, exclude).keys()
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    before, tied, no_smaller = _count(model), [], 0
    for path in (path for path in layers if path in chosen):
        layer = layers[path]
        weight: Tensor = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T  # type: ignore[assignment]
        if uses[id(layer.weight)] > 1:
            tied.append(path)
            continue
        rank = max(1, round(ratio * min(weight.shape)))
        no_smaller += rank * sum(weight.shape) >= weight.numel()
        model.set_submodule(path, LowRank(weight, layer.bias, rank))  # type: ignore[arg-type]
    log.info(
        f"Factored {len(chosen) - len(tied)} layers at ratio {ratio}: "
        f"{before:,} parameters before, {_count(model):,} after."
    )
    if tied:
        log.info(f"Left whole, because the weight is tied: {', '.join(tied)}.")
    if no_smaller:
        log.warning(
            f"Ratio {ratio} saves no parameters in {no_smaller} of those layers. A square one needs a ratio below 0.5."
        )
    return model


def _matching(layers: dict[str, nn.Module], patterns: Sequence[str]) -> dict[str, nn.Module]:
    found: dict[str, nn.Module] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = {path: layer for path, layer in layers.items() if fnmatchcase(path, pattern)}
        if not matches:
            raise ValueError(
                f"the pattern {pattern} matches no linear layer; their paths are like {next(iter(layers), None)}"
            )
        found |= matches
    return found


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())

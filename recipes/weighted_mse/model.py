"""A regressor written as its user would write it, with nothing in it about devices."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

script = getattr(torch.jit, "script", lambda function: function)  # torch 2.16 has none


@script
def weighted_mse(output: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    return ((output - target) ** 2 * weights).mean()


def make_loss(weights: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda output, target: weighted_mse(output, target, weights)


class Regressor(nn.Module):
    weights: Tensor

    def __init__(self, inputs: int, outputs: int, hidden: int = 128, weights: Sequence[float] | None = None) -> None:
        super().__init__()
        if weights is not None and len(weights) != outputs:
            raise ValueError(f"there are {len(weights)} weights for {outputs} outputs")
        self.body = nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU())
        self.head = nn.Linear(hidden, outputs)
        self.register_buffer("weights", torch.ones(outputs) if weights is None else torch.tensor(weights).float())
        self.loss = make_loss(self.weights)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x.reshape(len(x), -1).float()))


def step(model: Regressor, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    output = model(batch["x"])
    target = batch["y"].reshape(output.shape)
    return {"loss": model.loss(output, target), "output": output, "target": target}

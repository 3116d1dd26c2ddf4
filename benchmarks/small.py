"""A small MLP and a bare PyTorch loop for it. Run by itself, it takes one step and prints the time."""

import time
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn

BATCH = 256


def model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1))


def data(steps: int = 1000) -> torch.utils.data.TensorDataset:
    return torch.utils.data.TensorDataset(torch.randn(steps * BATCH, 64), torch.randn(steps * BATCH, 1))


class Samples(torch.utils.data.Dataset):
    """A Dataset of a user's own, which is read a sample at a time."""

    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.x[index], self.y[index]


def bare_loop(batches: Iterable[Sequence[torch.Tensor]]) -> Iterator[None]:
    """Yields after each step. It logs and checks nothing."""
    net, loss = model(), nn.MSELoss()
    optimizer = torch.optim.AdamW(net.parameters())
    for x, y in batches:
        optimizer.zero_grad()
        loss(net(x), y).backward()
        optimizer.step()
        yield


def indexed(x: torch.Tensor, y: torch.Tensor) -> Iterator[Sequence[torch.Tensor]]:
    """Shuffled batches of tensors in memory, for ever."""
    while True:
        for rows in torch.randperm(len(x)).split(BATCH):
            yield x.index_select(0, rows), y.index_select(0, rows)


if __name__ == "__main__":
    next(bare_loop(indexed(*data(1).tensors)))
    print(time.time())

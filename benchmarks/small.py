"""A small MLP and a bare PyTorch loop for it. Run by itself, it takes one step and prints the time."""

import time

import torch
from torch import nn

BATCH = 256


def model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1))


def data(steps: int = 1000) -> torch.utils.data.TensorDataset:
    return torch.utils.data.TensorDataset(torch.randn(steps * BATCH, 64), torch.randn(steps * BATCH, 1))


def bare_loop(dataset: torch.utils.data.TensorDataset) -> float:
    """Seconds a step. It indexes tensors in memory, and logs nothing."""
    net, loss, (x, y) = model(), nn.MSELoss(), dataset.tensors
    optimizer = torch.optim.AdamW(net.parameters())
    batches = torch.randperm(len(x)).split(BATCH)
    start = time.perf_counter()
    for rows in batches:
        optimizer.zero_grad()
        loss(net(x.index_select(0, rows)), y.index_select(0, rows)).backward()
        optimizer.step()
    return (time.perf_counter() - start) / len(batches)


if __name__ == "__main__":
    bare_loop(data(1))
    print(time.time())

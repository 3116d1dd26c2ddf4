"""The model and the Dataset that the runs in tests/fixtures/07a5150 name. They must not change."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width, rows=None):
        super().__init__()
        self.tables = nn.ModuleDict({name: nn.Embedding(count, 2) for name, count in (rows or {}).items()})
        self.line = nn.Linear(width + 2 * len(self.tables), 1)

    def forward(self, x, **ids):
        vectors = [table(ids[name]) for name, table in self.tables.items()]
        return self.line(torch.cat([x.float().reshape(len(x), -1), *vectors], 1))[:, 0]


class Waves(torch.utils.data.Dataset):
    def __init__(self, noise=0.0):
        self.noise = noise

    def __len__(self):
        return 53

    def __getitem__(self, index):
        x = torch.tensor([index, 2.0 * index]).sin()
        return {"x": x + self.noise * torch.randn(2), "y": x.sum()}


def loader():
    return torch.utils.data.DataLoader(Waves(0.1), 8, shuffle=True)

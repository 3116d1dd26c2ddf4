"""A 3D CNN for cubes of any size."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class VolumeNet(nn.Module):
    """Each stage halves the cube. GroupNorm, unlike batch norm, gives the same result however a batch is split."""

    def __init__(self, outputs: int = 1, channels: Sequence[int] = (16, 32, 64), inputs: int = 1) -> None:
        super().__init__()
        stages = [
            nn.Sequential(nn.Conv3d(before, after, 3, stride=2, padding=1), nn.GroupNorm(1, after), nn.ReLU())
            for before, after in zip([inputs, *channels], channels, strict=False)
        ]
        self.features = nn.Sequential(*stages)
        self.head = nn.Linear(2 * channels[-1], outputs)

    def forward(self, volumes: Tensor) -> Tensor:
        """Takes [rows, depth, height, width], or the same with channels after the rows."""
        features = self.features(volumes.unsqueeze(1) if volumes.dim() == 4 else volumes).flatten(2)
        return self.head(torch.cat([features.mean(2), features.amax(2)], dim=1))

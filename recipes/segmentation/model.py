"""A small 3D U-Net, its loss, and the Dice score."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric


def _block(inputs: int, outputs: int) -> nn.Sequential:
    """It has no normalisation, so a voxel's score depends neither on its batch nor on the far side of its patch."""
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, padding=1),
        nn.LeakyReLU(),
        nn.Conv3d(outputs, outputs, 3, padding=1),
        nn.LeakyReLU(),
    )


class UNet(nn.Module):
    def __init__(self, inputs: int = 1, classes: int = 2, channels: Sequence[int] = (8, 16, 32)) -> None:
        super().__init__()
        self.down = nn.ModuleList(_block(*pair) for pair in pairwise([inputs, *channels]))
        self.up = nn.ModuleList(_block(deep + shallow, shallow) for deep, shallow in pairwise(reversed(channels)))
        self.head = nn.Conv3d(channels[0], classes, 1)

    def forward(self, scan: Tensor) -> Tensor:
        """Takes [rows, channels, depth, height, width], or that without channels. Returns a logit for each class."""
        features, skipped = scan.unsqueeze(1) if scan.dim() == 4 else scan, []
        for level, block in enumerate(self.down):
            features = block(F.avg_pool3d(features, 2, ceil_mode=True) if level else features)
            skipped.append(features)
        for block, skip in zip(self.up, reversed(skipped[:-1]), strict=True):
            features = block(torch.cat([F.interpolate(features, skip.shape[2:]), skip], dim=1))
        return self.head(features)


def loss(logits: Tensor, mask: Tensor) -> Tensor:
    """Cross-entropy, and a soft Dice loss for each patch, which keeps a small structure from being ignored."""
    mask = mask.reshape(len(mask), *logits.shape[2:])
    found = logits.float().softmax(1)[:, 1:].flatten(1)
    wanted = torch.stack([mask == each for each in range(1, logits.shape[1])], dim=1).flatten(1)
    dice = (2 * (found * wanted).sum(1) + 1) / (found.sum(1) + wanted.sum(1) + 1)
    return F.cross_entropy(logits, mask) + (1 - dice).mean()


class Dice(Metric):
    """Over all voxels of the split: for each class that occurs but 0, the background, and their mean."""

    higher_is_better = True
    both: Tensor
    either: Tensor

    def __init__(self, classes: int = 2) -> None:
        super().__init__()
        for name in ("both", "either"):
            self.add_state(name, torch.zeros(classes, dtype=torch.int64), "sum")

    def update(self, logits: Tensor, mask: Tensor) -> None:
        found, wanted, classes = logits.argmax(1).flatten(), mask.flatten(), len(self.both)
        self.both += torch.bincount(found[found == wanted], minlength=classes)
        self.either += torch.bincount(found, minlength=classes) + torch.bincount(wanted, minlength=classes)

    def compute(self) -> dict[str, Tensor]:
        scores = 2 * self.both / self.either
        by_class = {str(index): scores[index] for index in range(1, len(scores)) if self.either[index]}
        return {"": scores[1:].nanmean()} | by_class

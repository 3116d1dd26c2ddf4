"""Metrics that the recipes share."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_auroc, multiclass_auroc
from torchmetrics.utilities import dim_zero_cat


class LogitAUROC(Metric):
    """The area under the ROC curve, of logits.

    torchmetrics' own guesses, batch by batch, whether it was given logits or probabilities. A short batch whose
    logits all lie between 0 and 1 is misread, and then the score depends on how batches were split.
    """

    higher_is_better = True
    logits: list[Tensor]
    labels: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("logits", [], "cat")
        self.add_state("labels", [], "cat")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self.logits.append(logits)
        self.labels.append(labels.long())

    def compute(self) -> Tensor:
        logits, labels = dim_zero_cat(self.logits).double(), dim_zero_cat(self.labels)
        if logits.dim() == 1:
            return binary_auroc(torch.sigmoid(logits), labels)
        return multiclass_auroc(logits.softmax(1), labels, logits.shape[1])

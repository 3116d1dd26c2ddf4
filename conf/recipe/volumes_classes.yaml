# @package _global_
# volumes as classification: labels count from 0, and model.outputs is the number of classes.
defaults:
  - volumes
  - _self_

model:
  outputs: 2
data:
  train: {_target_: trainkit.recipes.volumes.sample.generate, classes: "${model.outputs}"}
  fields:
    y: {key: label, dtype: int64, shape: []}
task:
  loss: {_target_: torch.nn.CrossEntropyLoss}
  metrics:
    rmse: null
    accuracy: {_target_: torchmetrics.classification.MulticlassAccuracy, num_classes: "${model.outputs}", average: micro}
    auc: {_target_: trainkit.recipes.metrics.LogitAUROC}
trainer:
  monitor: val/auc

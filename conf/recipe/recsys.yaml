# @package _global_
# A click model with its tables on the CPU, on real grocery purchases.
model:
  _target_: trainkit.recipes.recsys.model.ClickModel
  categories: ${vocab:}  # a table for each category field
  numbers: ${width:}     # all other fields but the target
  dim: 16
  hidden: [64]
data:
  train: ${recipes:}/recsys/groceries/train.csv.gz
  val: ${recipes:}/recsys/groceries/val.csv.gz
  fields:
    household: {category: true}
    product: {category: true}
    category: {category: true}
    numbers: {key: [times_bought, weeks_since, unit_spend], dtype: float32}
    label: bought_again
  batch_size: 1024
task:
  target: label
  loss: {_target_: torch.nn.BCEWithLogitsLoss}
  metrics:
    auc: {_target_: trainkit.recipes.metrics.LogitAUROC}
optimizer: {_target_: torch.optim.Adam, lr: 3e-3}
tables:
  modules: [embeddings]
  optimizer: rowwise_adagrad
  lr: 0.02
  init_scale: 0.01
placement:
  embeddings: cpu
trainer:
  epochs: 2
  monitor: val/auc

# @package _global_
# recsys with a 24,000,000 x 128 table (12.3 GB) and a simulated 1 GiB card, on generated ids.
model:
  _target_: trainkit.recipes.recsys.model.ClickModel
  categories: {item: 24_000_000}
  numbers: ${width:numbers}
  dim: 128
  hidden: [256]
data:
  train: {_target_: trainkit.recipes.recsys.zipf.generate, rows: "${model.categories.item}", samples: 2_000_000}
  val: 0.02
  fields: {item: item, numbers: numbers, label: label}
  batch_size: 8192
task:
  target: label
  loss: {_target_: torch.nn.BCEWithLogitsLoss}
  metrics:
    auc: {_target_: trainkit.recipes.metrics.LogitAUROC}
optimizer: {_target_: torch.optim.Adam, lr: 1e-3}
tables:
  modules: [embeddings]
  init_scale: 0.01
placement:
  embeddings: cpu
  tower: gpu:0
simulate: {devices: 1, memory: 1GiB}
trainer:
  monitor: val/auc

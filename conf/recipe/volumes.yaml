# @package _global_
# Regression by a 3D CNN over a folder with one HDF5 file for each sample, on generated cubes.
model:
  _target_: trainkit.recipes.volumes.model.VolumeNet
  outputs: 1
  channels: [16, 32, 64]
data:
  train: {_target_: trainkit.recipes.volumes.sample.generate}
  val: 0.2
  layout: files
  fields:
    x: {key: dataset, dtype: float32}
    y: {key: label, dtype: float32}
  batch_size: 16
task:
  inputs: [x]
  target: y
  loss: {_target_: torch.nn.MSELoss}
  metrics:
    rmse: {_target_: torchmetrics.MeanSquaredError, squared: false}
optimizer: {lr: 3e-3}
scheduler: {warmup: 10, decay: cosine}
trainer:
  epochs: 8
  log_every: 10

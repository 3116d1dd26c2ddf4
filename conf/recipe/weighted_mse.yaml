# @package _global_
# Multi-output regression whose loss is a closure over a buffer, on generated data.
model:
  _target_: trainkit.recipes.weighted_mse.model.Regressor
  inputs: ${width:x}
  outputs: ${width:y}
  hidden: 128
  weights: null  # one for each output; equal if null
data:
  train: {_target_: trainkit.recipes.weighted_mse.sample.generate}
  val: 0.2
  fields:
    x: {key: [x0, x1, x2, x3, x4, x5], standardize: true}
    y: {key: [y0, y1], dtype: float32}
  batch_size: 128
task:
  inputs: [x]
  target: y
  step: trainkit.recipes.weighted_mse.model.step
  weight: rows
  metrics:
    rmse: {_target_: torchmetrics.MeanSquaredError, squared: false, num_outputs: "${width:y}"}
optimizer: {lr: 1e-2}
scheduler: {warmup: 20, decay: cosine}
trainer:
  epochs: 20

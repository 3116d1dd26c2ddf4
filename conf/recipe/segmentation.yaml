# @package _global_
# A 3D U-Net on patches from a folder of HDF5 scans and masks of any sizes, on generated scans.
model:
  _target_: trainkit.recipes.segmentation.model.UNet
  inputs: 1
  classes: 2
  channels: [8, 16, 32]
data:
  train: {_target_: trainkit.recipes.segmentation.sample.generate}
  val: {fraction: 0.2, by: file}
  layout: files
  fields:
    scan: {dtype: float32, standardize: true}
    mask: {dtype: int64}
  patch: {size: [24, 24, 24], per_sample: 8, fields: [scan, mask]}
  batch_size: 4
task:
  inputs: [scan]
  target: mask
  loss: trainkit.recipes.segmentation.model.loss
  weight: rows
  metrics:
    dice: {_target_: trainkit.recipes.segmentation.model.Dice, classes: "${model.classes}"}
callbacks:
  picture: trainkit.recipes.segmentation.picture.Picture
optimizer: {lr: 3e-3}
scheduler: {warmup: 10, decay: cosine}
trainer:
  epochs: 4
  log_every: 10
  monitor: val/dice

# @package _global_
# Two towers with in-batch negatives, on real film ratings, scored against the whole catalogue.
model:
  _target_: trainkit.recipes.retrieval.model.TwoTowers
  users: ${vocab:user}
  items: ${vocab:item}
  past_users: ${values:user}
  past_items: ${values:item}
  dim: 32
data:
  train: ${recipes:}/retrieval/movietweetings/ratings.dat.gz
  val: 0.1
  fields:
    user: {key: 0, category: true}
    item: {key: 1, category: true}
  batch_size: 1024
task:
  step: {_target_: trainkit.recipes.retrieval.model.step, k: 10}
tables:
  modules: [users, items, item_bias]
  optimizer: adagrad
  lr: 0.05
  init_scale: 0.01
callbacks:
  vectors:
    _target_: trainkit.recipes.retrieval.vectors.WriteVectors
    users: ${ids:user}
    items: ${ids:item}
trainer:
  epochs: 3
  monitor: val/recall
  monitor_mode: max

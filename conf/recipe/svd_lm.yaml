# @package _global_
# Factor a Hugging Face language model's layers by SVD, then fine-tune it on text.
model:
  _target_: trainkit.recipes.svd_lm.model.load
  name: distilbert/distilgpt2  # on the hub, or a folder
transforms:
  - _target_: trainkit.recipes.svd_lm.factor.low_rank
    ratio: 0.5
    include: ["*"]
    exclude: []
data:
  train: {_target_: trainkit.recipes.svd_lm.text.sample}
  val: 0.1
  reader:
    _target_: trainkit.recipes.lora.text.windows
    tokenizer: ${model.name}
    window: 128
  batch_size: 4
task:
  inputs: {input_ids: input_ids}
  step: trainkit.recipes.svd_lm.model.step
  weight: trainkit.recipes.svd_lm.model.count_tokens
  metrics:
    perplexity: {_target_: trainkit.recipes.svd_lm.model.Perplexity}
optimizer: {lr: 2e-4}
scheduler: {warmup: 2, decay: linear}
trainer:
  clip_norm: 1.0
  log_every: 5
  monitor: val/perplexity

# @package _global_
# Fine-tune a Hugging Face language model on text with LoRA adapters.
model:
  _target_: trainkit.recipes.lora.model.load
  name: distilbert/distilgpt2  # on the hub, or a folder
  dtype: float32
transforms:
  - _target_: trainkit.recipes.lora.model.adapt  # takes the arguments of peft.LoraConfig
    r: 8
    lora_alpha: 16
    target_modules: all-linear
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
optimizer: {lr: 1e-3}
scheduler: {warmup: 2, decay: linear}
trainer:
  epochs: 2
  clip_norm: 1.0
  log_every: 5
  monitor: val/perplexity
callbacks:
  sample:
    _target_: trainkit.recipes.lora.model.Sample
    tokenizer: ${model.name}
    prompt: The statement

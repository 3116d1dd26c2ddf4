# @package _global_
# Fine-tune a Hugging Face chat model on conversations in JSON Lines, with the loss on the answers.
model:
  _target_: trainkit.recipes.chat.model.load
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # on the hub, or a folder
  dtype: float32
transforms:  # to train all weights, set transforms=[] and a lower rate, such as optimizer.lr=2e-5
  - _target_: trainkit.recipes.lora.model.adapt  # takes the arguments of peft.LoraConfig
    r: 16
    lora_alpha: 32
    target_modules: all-linear
data:
  train: {_target_: trainkit.recipes.chat.sample.generate}
  val: 0.1
  reader:
    _target_: trainkit.recipes.chat.data.Conversations
    model: ${model.name}
    max_tokens: null  # in a conversation; by default all that the model takes
    truncate: false
    reply_tokens: 256  # the most that predict writes for a line
    command: ${command}
    on_error: ${data.on_error}
  collate: trainkit.recipes.chat.data.collate
  batch_size: 4  # conversations
task:
  step:
    _target_: trainkit.recipes.chat.loss.AnswerLoss
    model: ${model.name}
  weight: trainkit.recipes.chat.loss.count_tokens
optimizer: {lr: 5e-4, weight_decay: 0.0}
scheduler: {warmup: 2, decay: linear}
trainer:
  epochs: 2
  clip_norm: 1.0
  log_every: 5
predict: {method: reply}
callbacks:
  sample:
    _target_: trainkit.recipes.chat.model.Sample
    model: ${model.name}
    prompt: Which train goes to Dunlin Bay?

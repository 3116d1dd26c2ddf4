# @package _global_
# Classify long documents by the sum of their sections' vectors, from a Hugging Face encoder.
model:
  _target_: trainkit.recipes.doc_classifier.model.DocumentClassifier
  name: google/bert_uncased_L-2_H-128_A-2  # on the hub, or a folder
  classes: ${vocab:label}
  hidden: 128
data:
  train: {_target_: trainkit.recipes.doc_classifier.sample.generate}
  val: 0.2
  fields:
    text: {dtype: str}
    label: {category: true}
  collate:
    _target_: trainkit.recipes.doc_classifier.sections.Sections
    tokenizer: ${model.name}
    length: 128
  batch_size: 8  # documents
task:
  inputs: [input_ids, attention_mask, sections]
  target: label
  loss: {_target_: torch.nn.CrossEntropyLoss}
  metrics:
    accuracy: {_target_: torchmetrics.classification.MulticlassAccuracy, num_classes: "${vocab:label}", average: micro}
optimizer: {lr: 3e-4}
scheduler: {warmup: 10, decay: linear}
trainer:
  epochs: 4
  clip_norm: 1.0
  log_every: 10
  monitor: val/accuracy

"""LoRA fine-tuning of a Hugging Face language model."""

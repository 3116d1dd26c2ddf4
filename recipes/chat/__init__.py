"""Fine-tuning a Hugging Face chat model on conversations."""

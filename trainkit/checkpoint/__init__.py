"""Checkpoints: safetensors and JSON, keyed by name. docs/checkpoints.md describes the format."""

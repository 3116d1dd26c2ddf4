"""Ordinary PyTorch for the built-in recipes. The core of trainkit never imports it."""

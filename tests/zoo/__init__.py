"""Toy versions of the architectures that transformers ships, trained under each layout beside a plain loop."""

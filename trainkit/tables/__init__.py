"""Embedding tables that train row by row."""

"""From YAML and overrides to typed settings. Nothing here imports torch."""

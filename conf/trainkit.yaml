# The primary config, unless --config-name names another.
defaults:
  - hydra_base
  - recipe: null
  - _self_

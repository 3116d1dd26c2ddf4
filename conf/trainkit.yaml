# Hydra's own settings. The defaults of all other keys are in trainkit/config/schema.py.
defaults:
  - _self_
  - recipe: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  run:
    dir: outputs/${recipe_name:${hydra.runtime.choices.recipe}}/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
  output_subdir: null  # trainkit writes .hydra/ itself, once it holds the folder's lock

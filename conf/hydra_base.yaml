# Hydra's own settings. The defaults of all other keys are in trainkit/config/schema.py.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  run:
    dir: outputs/${recipe_name:${oc.select:hydra.runtime.choices.recipe,null}}/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
  output_subdir: null  # trainkit writes .hydra/ itself, once it holds the folder's lock

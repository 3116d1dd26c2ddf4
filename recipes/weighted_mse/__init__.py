"""The code behind conf/recipe/weighted_mse.yaml."""

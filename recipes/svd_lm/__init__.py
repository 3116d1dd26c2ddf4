"""The code behind conf/recipe/svd_lm.yaml."""

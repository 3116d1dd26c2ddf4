"""The code behind conf/recipe/recsys.yaml."""

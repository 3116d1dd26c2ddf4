"""The code behind conf/recipe/volumes.yaml."""

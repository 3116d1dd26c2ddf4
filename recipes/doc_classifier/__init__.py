"""The code behind conf/recipe/doc_classifier.yaml."""

"""What the model is asked to do with a batch. There is one file for each kind of task."""

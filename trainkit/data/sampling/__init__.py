"""Which samples make up a split and an epoch, and in what order."""

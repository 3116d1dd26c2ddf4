"""`parallel.pipeline`: overlapping the micro-batches of a batch on the cards of a split model."""

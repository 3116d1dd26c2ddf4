"""The training step: forward, backward, the exchanges between ranks, and the update."""

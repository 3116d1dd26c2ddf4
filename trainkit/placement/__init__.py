"""Acting on a plan: moving each module to its device, and routing tensors between them."""

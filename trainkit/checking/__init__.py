"""`command=check`: the plain PyTorch that a layout is compared with, and how the two differ."""

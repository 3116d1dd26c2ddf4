"""Small tools that the other packages share: tensors in structures, devices, memory, processes."""

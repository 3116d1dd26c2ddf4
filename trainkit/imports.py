"""Importing torch quickly."""

import atexit
import gc
import importlib
import sys


def import_torch(for_a_model: bool = True) -> None:
    """Import torch with the garbage collector paused, which would otherwise take a sixth of the start-up."""
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module("torch._dynamo" if for_a_model else "torch")  # as optimizers and dispatch modes do
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or extensions, such as Triton, report their objects as leaked

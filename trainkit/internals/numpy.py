"""The state of NumPy's global generator, copied as bytes. `get_state` and `set_state` take 20 times as long."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

_MT19937_BYTES = 624 * 4 + 4  # its key and its position


def save_global_generator() -> Callable[[], None]:
    """Returns a function that restores the generator. Its state is undefined until that is called, or it is seeded."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return functools.partial(np.random.set_state, np.random.get_state(legacy=False))
    address = bits.ctypes.state_address
    saved = ctypes.string_at(address, _MT19937_BYTES)
    # Normal numbers are made in pairs. If the second of a pair was waiting, this takes it and leaves the key alone.
    normal = np.random.standard_normal()
    was_waiting = saved == ctypes.string_at(address, _MT19937_BYTES)

    def restore() -> None:
        np.random.set_bit_generator(bits)  # type: ignore[attr-defined]  # which drops any waiting number
        ctypes.memmove(address, saved, _MT19937_BYTES)
        if was_waiting:
            np.random.set_state(np.random.get_state(legacy=False) | {"has_gauss": 1, "gauss": normal})

    return restore

"""Which rows of offloaded tables are on the card. All is decided there, so the host never waits.

A row can be in one slot only: its key modulo their number. Uses of a slot's row earn it credit, and uses of other
rows that want the slot spend that. When the credit runs out, one of those takes over. So hot rows stay, and the cache
follows ids that drift.
"""

import torch
from torch import Tensor

from trainkit.tables import rules

_MOST_CREDIT = 8  # so a row that has gone cold leaves after at most nine uses of its rivals


def slot_bytes(rule: str, width: int, dtype: torch.dtype = torch.float32) -> int:
    """A row and its state, its key and its credit."""
    return round(dtype.itemsize * width * (1 + rules.state_ratio(rule, width, dtype))) + 16


class RowCache:
    def __init__(self, length: int, rule: str, width: int, dtype: torch.dtype, device: torch.device) -> None:
        """It takes at most `length` bytes. With no room, it has one slot that stays empty."""
        self.has_room = length >= slot_bytes(rule, width, dtype)
        self.slots = max(1, length // slot_bytes(rule, width, dtype))
        self.parts = {"weight": torch.zeros(self.slots, width, dtype=dtype, device=device)}
        for name, shape in rules.state_shapes(rule, self.slots, width).items():
            self.parts[name] = torch.zeros(shape, dtype=torch.float32, device=device)
        self._keys = torch.full((self.slots + 1,), -1, device=device)  # the last takes the writes that are not meant
        self.keys = self._keys[:-1]
        self._credit = torch.zeros(self.slots, dtype=torch.int64, device=device)
        self.is_empty = True
        self.is_ahead = False  # it may hold updates that host memory lacks

    def admit(self, keys: Tensor, uses: Tensor) -> tuple[Tensor, Tensor]:
        """Count the uses of some distinct keys. Returns the keys that leave, and those that enter. -1 is no key."""
        is_key = keys >= 0
        slots = keys.where(is_key, torch.arange(len(keys), device=keys.device)) % self.slots  # spread out, for speed
        tenants = self._keys[slots]
        is_miss = is_key & (tenants != keys)
        self._credit.index_add_(0, slots, uses.where(~is_miss, -uses) * is_key)
        credit = self._credit[slots]
        self._credit[slots] = credit.clamp(0, _MOST_CREDIT)
        claims = is_miss & (credit < 0)
        self._keys[slots.where(claims, self.slots)] = keys  # of several claims to a slot, any one may win
        has_won = claims & (self._keys[slots] == keys)
        self.is_empty = False
        return tenants.where(has_won, -1), keys.where(has_won, -1)

    def clear(self) -> None:
        self._keys.fill_(-1)
        self._credit.zero_()
        self.is_empty = True

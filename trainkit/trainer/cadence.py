"""`checkpoint.every`: at which steps a save is due."""

import time

from trainkit.base.world import World
from trainkit.config.kinds import seconds

_LONGEST_GUESS = 1.0  # seconds


class Cadence:
    """For a time, the first process's clock decides. It says how many steps may pass before the processes ask again."""

    def __init__(self, every: int | str | None, world: World) -> None:
        self._every, self._world = every, world
        self._saved = self._asked = time.monotonic()
        self._steps = self._left = 1

    def is_due(self, step: int) -> bool:
        if not isinstance(self._every, str):
            return self._every is not None and step % self._every == 0
        self._left -= 1
        if self._left:
            return False
        is_due, self._steps = self._world.gather(self._look(seconds(self._every)))[0]
        self._left = self._steps
        return is_due

    def _look(self, interval: float) -> tuple[bool, int]:
        now = time.monotonic()
        pace, self._asked = (now - self._asked) / self._steps, now
        remaining = self._saved + interval - now
        return remaining <= 0, max(1, min(int(min(remaining / 2, _LONGEST_GUESS) / pace), 2 * self._steps))

    def restart(self) -> None:
        self._saved = time.monotonic()

"""Faults to plant in a copy of the source, which the soak must find: a file, its text, and what replaces that."""

FAULTS = {
    "ids shifted by the last table's first row": (
        "checkpoint/increments.py",
        "_streams(shard, None if",
        "_streams(Shard(**vars(shard) | {'offset': shards[-1].offset}), None if",
    ),
    "rows changed before a resume are forgotten": ("checkpoint/increments.py", "^= 1", "^= 0"),
    "a table's step count is not restored": ("tables/table.py", 'self.steps = facts["steps"]', "pass"),
    "the card's cache is not written back": (
        "tables/card.py",
        "self._cache.keys, False)",
        "self._cache.keys[:0], False)",
    ),
    "clipping sees one process's rows": (
        "tables/optimizer.py",
        "** 2)[0] ** 0.5",
        "** 2)[0] ** 0.5 / self._world.size",
    ),
    "extend misplaces rows that move": ("checkpoint/grown.py", "dtype=out.dtype), low)", "dtype=out.dtype), 0)"),
}

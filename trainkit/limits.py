"""Sizes beyond which input is a mistake, and would only use up memory or time. docs/limits.md lists them."""

from trainkit.errors import TrainkitError

LINE_BYTES = 64 << 20  # of one row of a text file
COLUMNS = 100_000
FIELDS_IN_A_RANGE = 100_000
HASH_ROWS = 1 << 40
WINDOW_ROWS = 10_000_000
SAMPLE_NUMBERS = 1 << 30  # in a patch, or in a field's `shape`
PATCHES_PER_SAMPLE = 1_000_000
FOLDS = 1_000_000
YAML_DEPTH = 32
YAML_VALUES = 100_000  # of one file, with its aliases written out


def require(count: int, limit: int, what: str, fix: str) -> None:
    """`what` completes "... is over the limit", as in "The number of columns in a.csv"."""
    if count > limit:
        raise TrainkitError(f"{what} is over the limit of {limit:,}. {fix}")

"""Plain-text tables."""

from collections.abc import Sequence


def columns(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    widths = [max(len(row[index]) for row in rows) for index in range(len(rows[0]))]
    justified = ([(cell.rjust if i in right else cell.ljust)(widths[i]) for i, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in justified)

"""Tables and figures as plain text."""

from collections.abc import Sequence


def columns(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    widths = [max(len(row[index]) for row in rows) for index in range(len(rows[0]))]
    justified = ([(cell.rjust if i in right else cell.ljust)(widths[i]) for i, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in justified)


def rate(per_second: float) -> str:
    """A whole number, or two digits for a model so slow that rounding would hide its speed."""
    return f"{per_second:,.0f}" if per_second >= 10 else f"{per_second:.2g}"

"""The errors that a user can fix, and help with wording them."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from trainkit import redaction


class TrainkitError(Exception):
    """Bad input. The message is one paragraph that names the cause, the key or file, and the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Interrupted(KeyboardInterrupt):
    """A signal ended the run."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def listing(names: Iterable[object], most: int = 12) -> str:
    """Join names with commas, cutting a long list short."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return (", ".join(words[:most]) + rest) or "none"


def suggest(name: object, known: Iterable[object], kind: str = "choices") -> str:
    """A sentence or two that offer the nearest known name, and list the others."""
    words = [str(word) for word in known]
    nearest = get_close_matches(str(name), words, n=1)
    guess = f"Did you mean {nearest[0]}? " if nearest else ""
    return f"{guess}The {kind} are: {listing(words, 30)}."


def printable(text: str) -> str:
    """Text fit for a terminal or a log: without secrets, or the control characters of a file."""
    controls = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], redaction.without_credentials(redaction.hidden(text)))


def one_line(error: BaseException | str) -> str:
    """Another library's message, fit to stand inside one of ours."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def size(count: float) -> str:
    """Bytes as people read them."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"

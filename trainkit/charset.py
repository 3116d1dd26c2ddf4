"""Telling which encoding a text file was saved in."""

from charset_normalizer import from_bytes

GUESSED = "cp1252"  # nearly any bytes are valid in it, so it may be wrong


def encoding_of(raw: bytes) -> str | None:
    """Guess the encoding of text.

    The library misjudges short tables, so valid UTF-8 wins, and UTF-16 needs a zero byte.
    """
    candidates = ["utf_16", "utf_16_le", "utf_16_be"] if b"\0" in raw[:1000] else ["utf_8", GUESSED]
    matches = from_bytes(raw, cp_isolation=candidates, threshold=99, preemptive_behaviour=False)
    return max((match.encoding for match in matches), key="utf_8".__eq__, default=None)

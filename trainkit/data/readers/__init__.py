"""File formats, each read as parts with named columns."""

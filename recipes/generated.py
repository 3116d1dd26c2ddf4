"""Sample data that a recipe writes the first time it is needed."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

log = logging.getLogger(__name__)


def once(name: str, what: str, write: Callable[[Path], None]) -> Path:
    """The folder outputs/generated/<name>. Several processes may ask at the same time."""
    folder = Path("outputs", "generated", name)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        aside = tempfile.mkdtemp(prefix=".", dir=folder.parent)
        try:
            write(Path(aside))
            with contextlib.suppress(OSError):  # another was quicker
                os.rename(aside, folder)
        finally:
            shutil.rmtree(aside, ignore_errors=True)
    log.info(f"Using generated sample data in {folder}: {what}. Set data.train for your own.")
    return folder

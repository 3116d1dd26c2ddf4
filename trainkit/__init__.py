"""A PyTorch trainer in which the place of each module is configuration.

The four names exported here are the whole Python interface. Everything else is private.
"""

from pathlib import Path as _Path

from trainkit.api import place, run
from trainkit.callback import Callback
from trainkit.errors import TrainkitError

__all__ = ["Callback", "TrainkitError", "place", "run"]

# A wheel holds conf/ and recipes/ inside the package; a checkout holds them beside it.
if not (_Path(__file__).parent / "recipes").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

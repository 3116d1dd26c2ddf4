"""Reading values from a device without draining its queue."""

from trainkit.base.transfers import Arriving

__all__ = ["Arriving"]

"""Reading values from a device without draining its queue."""

from typing import Any

import torch
from torch import Tensor


class Arriving:
    """A tensor on its way to the host. Reading it waits only for the work that was queued before it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._event = tensor.detach(), None
        if not tensor.is_cpu and tensor.device.type in ("cuda", "sim"):
            self._tensor = self._tensor.to("cpu", non_blocking=True)
            self._event = torch.get_device_module(tensor.device).current_stream(tensor.device).record_event()

    def read(self) -> Any:
        if self._event:
            self._event.synchronize()
        return self._tensor.tolist()

"""Keeping the processes on one path through a model whose modules exchange tensors."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from trainkit.base.world import World
from trainkit.errors import TrainkitError, listing
from trainkit.internals import pytorch


def backend_for(device: torch.device) -> str:
    return dist.Backend.default_device_backend_map.get(device.type, "gloo")


class Lockstep:
    """Before each exchange, the processes compare on the host which one they have come to.

    Otherwise one that took another branch would hang, or add up tensors that have nothing to do with each other.
    """

    def __init__(self, world: World) -> None:
        self._apart = functools.cache(world.apart)
        self.finish_lookups: Callable[[], None] = lambda: None  # serves the tables' rows until nobody wants any more
        self.in_training = self.in_scoring = False  # whether every process must then take part in every pass
        self.is_running = False  # they do now
        self.is_padding = False  # this one runs on rows that count for nothing
        self._group_for = functools.cache(lambda backend: dist.new_group(backend=backend, timeout=world.timeout))

    @contextlib.contextmanager
    def running(self, is_padding: bool = False) -> Iterator[None]:
        self.is_running, self.is_padding = True, is_padding
        try:
            yield
        finally:
            self.is_running = self.is_padding = False

    def meet(self, place: str, count: int = 0, is_backward: bool = False) -> int:
        """Wait until all processes are here. Returns the sum of their counts."""
        with pytorch.without_modes():
            if not is_backward and pytorch.running_backward() is None:
                with torch.enable_grad():  # or the tables forget the rows that a recomputation needs
                    self.finish_lookups()
            places, counts = self._apart().columns(zlib.crc32(place.encode()), count)
        if len(set(places)) > 1:
            self._stop(place)
        return int(sum(counts))

    def _stop(self, place: str) -> None:
        places = self._apart().gather(place)
        found = listing(f"rank {places.index(each)} is at {each}" for each in dict.fromkeys(places))
        raise TrainkitError(
            f"The processes take different paths through the model: {found}. A batch norm in training mode and a "
            "sharded module must run in all of them, in one order. Call it in each, if need be on no rows; or name "
            "the batch norm in trainer.eval, or leave the module out of parallel.shard."
        )

    def sum(self, tensor: Tensor) -> Tensor:
        """After `meet`: the sum of all processes' tensors, by the device's own backend."""
        with pytorch.without_modes():
            total = tensor.detach().clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=self._group_for(backend_for(tensor.device)))
        return total

"""The gradients of a model that is sharded in part. The rest of it is replicated."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from trainkit.base.shards import division_of
from trainkit.base.world import World
from trainkit.internals import fsdp
from trainkit.parallel.ddp import ReplicatedReducer
from trainkit.sharding.guard import guarded
from trainkit.sharding.sharded import ShardedModules


class ShardedReducer(ReplicatedReducer):
    """FSDP2 reduces each unit in each backward pass, so no process ever holds a whole gradient for long."""

    def __init__(
        self, model: nn.Module, world: World, overlaps: Callable[[nn.Parameter], bool], sharded: ShardedModules
    ) -> None:
        super().__init__(model, world, overlaps)
        self._sharded = sharded
        self._divided: list[nn.Parameter] = []
        self._handed_over: dict[nn.Parameter, Tensor | None] = {}

    def set_parameters(self, parameters: Sequence[nn.Parameter]) -> None:
        self._divided = [each for each in parameters if division_of(each)]
        super().set_parameters([each for each in parameters if not division_of(each)])

    def before_forward(self) -> None:
        self._sharded.used.clear()
        self._handed_over = {}
        for dtensor in self._sharded.dtensors.values():
            dtensor.grad = None

    def reduce(self, loss: float) -> float:
        loss = super().reduce(loss)
        names = {
            division.name: each for each in self._divided if each.requires_grad and (division := division_of(each))
        }
        unused = self._world.gather([index for index, name in enumerate(names) if name not in self._sharded.used])
        listed = list(names.values())
        for index in set(unused[0]).intersection(*unused):
            self._sharded.dtensors[listed[index]].grad = None
        self.before_update()
        return loss

    def before_update(self) -> None:
        """The optimizers' parameters take the DTensors' gradients, also those that a hook has replaced."""
        for parameter in self._divided:
            gradient = self._sharded.dtensors[parameter].grad
            if gradient is not self._handed_over.get(parameter):
                self._handed_over[parameter] = gradient
                parameter.grad = None if gradient is None else fsdp.local_rows(gradient)
                if parameter.grad is not None and (division := division_of(parameter)):
                    guarded(parameter.grad, division)

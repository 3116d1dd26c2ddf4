"""A model's sharded modules, on torch's `fully_shard`.

The modules hold DTensors, as in any FSDP2 program. The parameters that the model was built with shrink to this
process's rows of those, and share their memory. So optimizers, clipping and checkpoints work on plain tensors.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from trainkit.base.frames import is_users
from trainkit.base.nested import map_tensors
from trainkit.base.shards import OWN_ROWS, Division, division_of
from trainkit.base.world import World
from trainkit.config.paths import label
from trainkit.errors import TrainkitError
from trainkit.internals import fsdp, pytorch
from trainkit.parallel.lockstep import Lockstep, backend_for
from trainkit.sharding import collectives, guard
from trainkit.sharding.units import Unit

T = TypeVar("T")
# Where torch can send zeros for a parameter that this process has not used, processes may branch within a unit.
_FILLS_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
_MIXED = "DTensor", "its data is not allocated"  # in torch's errors


class _Root(nn.Module):
    """FSDP2 needs one module above all units, which each forward pass goes through. A step may call any submodule."""

    def __init__(self, units: Sequence[nn.Module]) -> None:
        super().__init__()
        self.units = nn.ModuleList(units)

    def forward(self, work: Callable[[], object]) -> None:
        work()


class ShardedModules:
    def __init__(self, model: nn.Module, device: torch.device, size: int, world: World, lockstep: Lockstep) -> None:
        """`size` processes hold one copy. All processes make each call together."""
        self._model, self._world, self._lockstep = model, world, lockstep
        self._runtime = torch.get_device_module(device)
        self._main_stream = self._runtime.current_stream(device)
        self._mesh = _mesh(device, size, world)
        self._names = {id(each): name for name, each in reversed(model.state_dict(keep_vars=True).items())}
        self._slots: dict[nn.Parameter, list[tuple[dict[str, Any], str]]] = {}  # where modules hold each parameter
        for slots in map(fsdp.parameter_slots, model.modules()):
            for name, parameter in slots.items():
                self._slots.setdefault(parameter, []).append((slots, name))
        self._undo = contextlib.ExitStack()
        self.dtensors: dict[nn.Parameter, nn.Parameter] = {}  # by this process's rows of each
        self.used: set[str] = set()  # the names of those that have had a gradient here
        self._watched: set[nn.Parameter] = set()
        self._is_in_forward = False

    def divide(self, units: Sequence[Unit], fill: Callable[[Tensor], None]) -> None:
        """One unit after another gets its values from `fill`, and gives up all rows but this process's."""
        modules = [self._model.get_submodule(unit.path) for unit in units]
        for module in {each for unit in modules for each in unit.modules()}:
            self._undo.callback(fsdp.undoing(module))
        for unit, module in zip(units, modules, strict=True):
            for parameter in unit.parameters:
                fill(parameter)
            self._divide(unit, module)
        self._root = _Root(modules)
        fully_shard(self._root, mesh=self._mesh, ignored_params=set(self._root.parameters()))
        self.forward(lambda: None)  # which sets FSDP2's shared state up

    def _divide(self, unit: Unit, module: Any) -> None:
        self._undo.enter_context(module.register_forward_hook(_without_views))
        others = set(module.parameters()).difference(unit.parameters)
        fully_shard(module, mesh=self._mesh, reshard_after_forward=True, ignored_params=others)
        module.set_gradient_divide_factor(1.0)  # each process's loss is weighted by its share already
        module.set_force_sum_reduction_for_comms(True)
        if _FILLS_UNUSED:
            module.set_reduce_scatter_unused_params(True, recurse=False)
        module.set_custom_all_gather(collectives.AllGather(functools.partial(self._before_gathering, unit)))
        module.set_custom_reduce_scatter(collectives.ReduceScatter(functools.partial(self._before_reducing, unit)))
        self._undo.enter_context(module.register_forward_pre_hook(lambda *_: self._watch_gradients(unit)))
        for parameter in unit.parameters:
            self._shrink(parameter)

    def _shrink(self, parameter: nn.Parameter) -> None:
        dtensor, group, name = self._held(parameter), self._mesh.get_group("shard"), self._names[id(parameter)]
        shape, own = tuple(parameter.shape), fsdp.local_rows(dtensor)
        start = min(group.rank() * -(-shape[0] // group.size()), shape[0])
        parameter.data, parameter.grad = own, None
        division = Division(name, shape, range(start, start + len(own)), self._world.rank < group.size(), group)
        guard.guarded(parameter, division)
        setattr(dtensor, OWN_ROWS, parameter)
        self.dtensors[parameter] = dtensor
        dtensor.requires_grad_().register_hook(functools.partial(_refuse_direct_use, name))
        dtensor.requires_grad_(parameter.requires_grad)

    def _held(self, parameter: nn.Parameter) -> nn.Parameter:
        """What the model has in this parameter's place now: its DTensor, or during a pass all its rows."""
        slots, name = self._slots[parameter][0]
        return slots[name]

    def _put(self, parameter: nn.Parameter, value: Tensor) -> None:
        for slots, name in self._slots[parameter]:
            slots[name] = value

    def require_same_places(self) -> None:
        """FSDP2 would put a replaced weight back, and a checkpoint knows each by its first name."""
        named = self._model.state_dict(keep_vars=True)
        held = set(map(id, named.values()))
        for parameter, dtensor in self.dtensors.items():
            name = self._names[id(parameter)]
            if self._held(parameter) is not dtensor or (id(dtensor) in held and named.get(name) is not dtensor):
                raise TrainkitError(
                    f"parallel.shard: a callback has replaced or moved {name}, which is sharded. Change it in place, "
                    "make that change under `transforms`, or leave its module out of parallel.shard."
                )

    def _watch_gradients(self, unit: Unit) -> None:
        for parameter in unit.parameters:
            if parameter not in self._watched and (gathered := self._held(parameter)).requires_grad:
                self._watched.add(parameter)
                name = self._names[id(parameter)]
                gathered.register_post_accumulate_grad_hook(functools.partial(_note, self.used, name))

    def _before_gathering(self, unit: Unit) -> None:
        if self._is_in_forward and pytorch.running_backward() is not None:
            raise TrainkitError(
                f"parallel.shard: the forward pass takes a derivative through {label(unit.path)}, whose weights are "
                "gathered for one backward pass only. Leave it out of parallel.shard."
            )
        with self._runtime.stream(self._main_stream):  # FSDP2 has chosen another, but meeting also serves the tables
            self._lockstep.meet(label(unit.path))

    def _before_reducing(self, unit: Unit) -> None:
        names = [] if _FILLS_UNUSED else [self._names[id(each)] for each in unit.parameters]
        used = [name for name in names if name in self.used]
        self._lockstep.meet(f"the gradient of {', '.join(used) or label(unit.path)}")

    def forward(self, function: Callable[[], T]) -> T:
        """Run a forward pass, or a step that calls parts of the model."""
        results: list[T] = []
        self._is_in_forward = True
        try:
            self._root(lambda: results.append(function()))
        except (RuntimeError, _PartTaken) as error:
            if isinstance(error, RuntimeError) and "DTensor" not in str(error):
                raise
            raise _direct_use(f"A sharded weight, at {_place(traceback.extract_tb(error.__traceback__))},") from None
        finally:
            self._is_in_forward = False
        return results.pop()

    @contextlib.contextmanager
    def holding_own_rows(self) -> Iterator[None]:
        """Inside, `model.parameters()` gives what an optimizer is to be made of."""
        for parameter in self.dtensors:
            self._put(parameter, parameter)
        try:
            yield
        finally:
            for parameter, dtensor in self.dtensors.items():
                self._put(parameter, dtensor.requires_grad_(parameter.requires_grad))

    def join(self) -> None:
        """Make the model whole and ordinary again, for a caller who has given it as an object."""
        self._undo.close()
        for parameter, dtensor in self.dtensors.items():
            division = division_of(parameter)
            assert division
            parameter.grad, parameter.data = None, division.whole(parameter)
            guard.release(parameter)
            self._put(parameter, parameter.requires_grad_(dtensor.requires_grad))


@contextlib.contextmanager
def refusing_partial_values() -> Iterator[None]:
    """For callbacks and hooks, which find DTensors among the model's parameters and gradients."""
    try:
        with fsdp.reading_numbers(_number), fsdp.refusing_lost_writes(_lost_write):
            yield
    except RuntimeError as error:
        if not any(each in str(error) for each in _MIXED):
            raise
        raise TrainkitError(
            f"parallel.shard: {_place(traceback.extract_tb(error.__traceback__))} takes a sharded weight or gradient "
            f"for an ordinary tensor. {guard.ADVICE}"
        ) from None


def _number(tensor: DTensor) -> Any:
    """torch would give this process's part of a norm, a sum or a maximum as if it were the result."""
    if fsdp.is_divided(tensor):
        raise TrainkitError(
            f"parallel.shard: {_place(traceback.extract_stack())} reads a number from a sharded weight or gradient, "
            f"which would be that of this process's rows alone. {guard.ADVICE}"
        )
    return fsdp.local_rows(tensor).item()


class _PartTaken(TrainkitError):
    pass


def _lost_write() -> TrainkitError:
    return _PartTaken(
        f"parallel.shard: {_place(traceback.extract_stack())} sets the data of a sharded weight or gradient, or takes "
        "a part of one, which reaches only a copy. To read rows, call full_tensor() first, in every process. To change "
        "it, use an in-place operator such as copy_ on the whole tensor, or leave its module out of parallel.shard."
    )


def _mesh(device: torch.device, size: int, world: World) -> DeviceMesh:
    """Neighbouring ranks share a copy, since they share a machine. The groups are ours, for the sake of the timeout."""
    ranks, options = torch.arange(world.size).view(-1, size), {"backend": backend_for(device), "timeout": world.timeout}
    shard, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), **options)
    if size == world.size:
        return DeviceMesh.from_group(shard, device.type, mesh_dim_names=("shard",))
    replicate, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist(), **options)
    return DeviceMesh.from_group([replicate, shard], device.type, ranks, mesh_dim_names=("replicate", "shard"))


def _without_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP2 gathers for the backward pass in a hook on the output, which a view loses if it is changed in place."""
    if not torch.is_grad_enabled():
        return output
    return map_tensors(
        lambda each: each.clone() if each.requires_grad and pytorch.base(each) is not each else each, output
    )


def _note(used: set[str], name: str, _: Tensor) -> None:
    """Not a method, since Python cannot collect a cycle that goes through a tensor's hook."""
    used.add(name)


def _place(stack: traceback.StackSummary) -> str:
    lines = [each for each in stack if is_users(each.filename)]
    return f"{lines[-1].filename}:{lines[-1].lineno}" if lines else "the step"


def _refuse_direct_use(name: str, _: Tensor) -> None:
    raise _direct_use(name)


def _direct_use(what: str) -> TrainkitError:
    return TrainkitError(
        f"{what} is used outside a call of its module, where each process has only some of its rows. In "
        "parallel.shard, name a module that holds both the weight and that code, or leave the weight's module out."
    )

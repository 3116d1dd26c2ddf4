"""Planning `parallel.shard`, refusing what cannot go with it, and dividing the modules."""

import contextlib
import ctypes
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainkit.assemble.context import Context
from trainkit.base.devices import CPU, simulator
from trainkit.config.paths import label, within
from trainkit.config.schema import Config
from trainkit.errors import TrainkitError
from trainkit.parallel.ddp import broadcast
from trainkit.parallel.lockstep import Lockstep
from trainkit.probes.built import BuiltModel
from trainkit.sharding.deferred import Deferred, leave_mapping
from trainkit.sharding.scratch import Scratch
from trainkit.sharding.units import Unit, choose_units, device_of, holders_of

if TYPE_CHECKING:
    from trainkit.sharding.sharded import ShardedModules

_M_MMAP_THRESHOLD = -3


def shard_size(config: Config, processes: int) -> int:
    """The processes that share one copy of the sharded modules. With 1, nothing is divided."""
    size = (config.parallel.shard_size or processes) if config.parallel.shard and processes > 1 else 1
    if processes % size:
        raise TrainkitError(
            f"parallel.shard_size={size} does not divide the {processes} processes into equal groups. Give a divisor "
            f"of {processes}, or remove it to shard over all."
        )
    return size


def make_builder(context: Context) -> Scratch | Deferred | None:
    """What keeps the large weights out of this process's own memory until they are divided."""
    if shard_size(context.config, context.world.size) == 1:
        return None
    if not context.machine.own:
        _return_freed_tensors()
    if "model" in context.given:
        return None
    return Deferred() if context.world.rank else Scratch(context.folder)


def plan_units(context: Context, built: BuiltModel, processes: int) -> list[Unit]:
    if not built.config.parallel.shard:
        return []
    stored = built.model.state_dict(keep_vars=True)
    with_unseen_row = [stored[name] for name in context.splits.encoding.untrained if name in stored]
    kept_whole = [*(each.weight for each in built.tables.values()), *with_unseen_row]
    units = choose_units(built.inventory, built.config.parallel.shard, kept_whole)
    return units if shard_size(built.config, processes) > 1 else []


def check_units(
    built: BuiltModel,
    units: Sequence[Unit],
    layout: Mapping[str, torch.device],
    offloaded: Collection[str],
    changing: Collection[str],
) -> None:
    """`changing` names the state that the forward pass changes."""
    if not units:
        return
    if obstacle := _obstacle(built, units, offloaded, changing):
        raise TrainkitError(f"parallel.shard cannot be used {obstacle}.")
    device_of(built.inventory, units, layout)


def _obstacle(built: BuiltModel, units: Sequence[Unit], offloaded: Collection[str], changing: Collection[str]) -> str:
    divided = {each for unit in units for each in unit.parameters}
    for path in (each for each in holders_of(built.inventory, units) if each in offloaded):
        return f"on {label(path)}, which is under offload. Take it out of one of them"
    for name in (name for name, each in built.model.named_parameters() if each in divided and name in changing):
        return f"on {name}, since the forward pass changes it, and works on a gathered copy. Leave its module out"
    for path in built.selected("compile"):
        if inner := [unit.path for unit in units if unit.path != path and within(unit.path, path)]:
            return f"on {inner[0]} within {label(path)}, which is under trainer.compile. Compile the sharded modules"
    if built.trains and built.config.parallel.pipeline:
        return "with parallel.pipeline=true, which reorders the passes that gather the weights. Choose one of them"
    if built.trains and built.task.is_manual:
        return "with manual optimization, which makes its own updates. Use automatic optimization, or `optimizers`"
    return ""


@contextlib.contextmanager
def sharded(
    context: Context, built: BuiltModel, units: Sequence[Unit], layout: Mapping[str, torch.device], lockstep: Lockstep
) -> Iterator["ShardedModules"]:
    """Give every process the first one's model, and of the units only its own rows."""
    from trainkit.sharding.sharded import ShardedModules, refusing_partial_values  # which imports DTensor

    config, world, inventory = context.config, context.world, built.inventory
    device, divided = device_of(inventory, units, layout), {each for unit in units for each in unit.parameters}
    made_by_seed = {each.weight for each in built.tables.values() if config.tables.init_scale is not None}
    every = [each for own in inventory.tensors.values() for each in own if each not in made_by_seed]
    if len({repr(each) for each in world.gather([(each.shape, each.dtype) for each in every])}) > 1:
        raise TrainkitError(
            "parallel.shard: the processes have built models of different shapes. Only the first has the initial "
            "weights, so let no shape depend on their values, or save the finished model and load that."
        )
    for parameter in set(built.model.parameters()) - divided - {each.weight for each in built.tables.values()}:
        leave_mapping(parameter)
    broadcast([each for each in every if each not in divided])

    def fill(parameter: Tensor) -> None:
        if context.checkpoint:  # whose rows each process reads for itself
            parameter.data = torch.empty_like(parameter)
        else:
            leave_mapping(parameter)
            broadcast([parameter])

    with contextlib.ExitStack() as stack:
        if device.type == "sim":
            simulator().support_fully_shard()
        if device != CPU:
            stack.enter_context(torch.get_device_module(device).device(device))
        else:
            _return_freed_tensors()
        modules = ShardedModules(built.model, device, shard_size(config, world.size), world, lockstep)
        modules.divide(units, fill)
        lockstep.in_training = lockstep.in_scoring = True
        with refusing_partial_values():
            yield modules
        if "model" in context.given:
            modules.join()


def _return_freed_tensors() -> None:
    """glibc would keep each gathered unit's memory, scattered over its heaps, until the process held them all."""
    if "MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)

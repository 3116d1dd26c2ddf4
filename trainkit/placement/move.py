"""Moving tensors in place, so that closures, ties, hooks and optimizers keep the right ones."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from trainkit.base import mapped
from trainkit.base.devices import CPU
from trainkit.internals.pytorch import storage_key
from trainkit.plan.inventory import Inventory

PLACED = "_is_placed"  # marks a module's tensor that is no parameter, but stays where it is like one


def move_model(inventory: Inventory, layout: Mapping[str, torch.device], offloaded: Collection[str] = ()) -> None:
    """The parameters of `offloaded` modules become tensors of their card without leaving host memory."""
    devices = set(layout.values())
    together: dict[int, tuple[torch.device, list[Tensor]]] = {}
    staying = [weight for path in offloaded for weight in inventory.modules[path].parameters(recurse=False)]
    to_map = set(map(storage_key, staying))
    for path, own in inventory.tensors.items():
        for tensor in own:
            together.setdefault(storage_key(tensor), (layout[path], []))[1].append(tensor)
            if not isinstance(tensor, nn.Parameter) and devices != {CPU}:
                setattr(tensor, PLACED, True)
    for key, (device, views) in together.items():
        _move_views(views, device, key in to_map)
    for path, module in inventory.modules.items():
        if isinstance(module, nn.RNNBase) and path not in offloaded:
            module.flatten_parameters()
        if hasattr(module, "use_kernels") and any(device.type == "sim" for device in devices):
            # Hugging Face picks kernels by the type of device, and refuses one that it does not know.
            vars(module)["_kernels_device"] = CPU


def move(tensors: Iterable[Tensor], device: torch.device) -> None:
    for tensor in (tensor for tensor in tensors if tensor.device != device):
        _move_views([tensor], device)


def _move_views(views: list[Tensor], device: torch.device, is_offloaded: bool = False) -> None:
    """Tensors that share memory go on sharing it."""
    first = views[0]
    if first.device == device and mapped.is_mapped(first) == is_offloaded:
        return

    def put(data: Tensor) -> Tensor:
        return mapped.of(data, device) if is_offloaded else data.to(device, copy=True)

    if len(views) == 1 or any(view.dtype != first.dtype for view in views):
        moved = [put(view.data) for view in views]
    else:
        length = first.untyped_storage().nbytes() // first.element_size()
        whole = put(first.data.as_strided([length], [1], 0))
        moved = [whole.as_strided(view.shape, view.stride(), view.storage_offset()) for view in views]
    for view, data in zip(views, moved, strict=True):
        grad = view.grad if view.is_leaf else None
        _hold(view, data)
        if grad is not None:
            view.grad = None if is_offloaded else grad.to(device)


def _hold(tensor: Tensor, data: Tensor) -> None:
    if tensor.layout == torch.strided:
        tensor.data = data
        return
    other = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
    vars(other).update(vars(tensor))
    torch.utils.swap_tensors(tensor, other)  # a sparse tensor's `data` cannot change device

"""Moving tensors in place, so that closures, ties, hooks and optimizers keep the right ones."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from trainkit.base.devices import CPU
from trainkit.internals.pytorch import storage_key
from trainkit.plan.inventory import Inventory

PLACED = "_is_placed"  # marks a module's tensor that is no parameter, but stays where it is like one


def move_model(inventory: Inventory, layout: Mapping[str, torch.device]) -> None:
    devices = set(layout.values())
    together: dict[int, tuple[torch.device, list[Tensor]]] = {}
    for path, own in inventory.tensors.items():
        for tensor in own:
            together.setdefault(storage_key(tensor), (layout[path], []))[1].append(tensor)
            if not isinstance(tensor, nn.Parameter) and devices != {CPU}:
                setattr(tensor, PLACED, True)
    for device, views in together.values():
        _move_views(views, device)
    for module in inventory.modules.values():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
        if hasattr(module, "use_kernels") and any(device.type == "sim" for device in devices):
            # Hugging Face picks kernels by the type of device, and refuses one that it does not know.
            vars(module)["_kernels_device"] = CPU


def move(tensors: Iterable[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        _move_views([tensor], device)


def _move_views(views: list[Tensor], device: torch.device) -> None:
    """Tensors that share memory go on sharing it."""
    first = views[0]
    if first.device == device:
        return
    if len(views) == 1 or any(view.dtype != first.dtype for view in views):
        moved = [view.data.to(device) for view in views]
    else:
        length = first.untyped_storage().nbytes() // first.element_size()
        whole = first.data.as_strided([length], [1], 0).to(device)
        moved = [whole.as_strided(view.shape, view.stride(), view.storage_offset()) for view in views]
    for view, data in zip(views, moved, strict=True):
        grad = view.grad if view.is_leaf else None
        _hold(view, data)
        if grad is not None:
            view.grad = grad.to(device)


def _hold(tensor: Tensor, data: Tensor) -> None:
    if tensor.layout == torch.strided:
        tensor.data = data
        return
    other = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
    vars(other).update(vars(tensor))
    torch.utils.swap_tensors(tensor, other)  # a sparse tensor's `data` cannot change device

"""Keeping a torch optimizer's state in host memory, for the parameters that are marked for it."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainkit.base import mapped
from trainkit.base.nested import tensors
from trainkit.errors import listing
from trainkit.internals import pytorch
from trainkit.offload import slices

log = logging.getLogger(__name__)
_MARK = "_has_offloaded_state"
_MAKERS = {"zeros_like", "ones_like", "full_like", "empty_like", "clone"}


@contextlib.contextmanager
def offloading_state(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside, a new optimizer keeps the state of these parameters in host memory."""
    with contextlib.ExitStack() as stack:
        for parameter in parameters:
            vars(parameter)[_MARK] = True
            stack.callback(vars(parameter).pop, _MARK, None)
        yield


def making_optimizer(parameters: Iterable[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Run an optimizer's constructor inside this, since it may already allocate state."""
    offloaded = [weight for weight in parameters if _MARK in vars(weight)]
    return _MakeInHostMemory(offloaded) if offloaded else contextlib.nullcontext()


def place_loaded_state(owner: Tensor, values: Tensor) -> Tensor:
    """Put loaded state where `owner` keeps its own. That is a parameter, or the state that is being replaced."""
    is_offloaded = _MARK in vars(owner) or mapped.is_mapped(owner)
    return mapped.of(values, owner.device) if is_offloaded and _can_move(values) else values.to(owner.device)


def _can_move(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel() > 1 and not tensor.requires_grad


class OffloadedState:
    """Torch's elementwise optimizers step in slices. Any other takes its one step as ever, on mapped state."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.names = {weight: name for name, weight in parameters.items() if _MARK in vars(weight)}
        self._have_stepped: set[Tensor] = set()

    def step(self, optimizer: Any) -> None:
        if not self.names:
            optimizer.step()
        elif type(optimizer) in slices.ELEMENTWISE and not pytorch.is_step_watched(optimizer):
            sliced = set(filter(slices.can_slice, self.names))
            self._step_whole(
                slices.without(optimizer, sliced), [weight for weight in self.names if weight not in sliced]
            )
            slices.step(optimizer, sliced)
            pytorch.mark_stepped(optimizer)
        else:
            self._step_whole(optimizer, list(self.names))

    def _step_whole(self, optimizer: Any, parameters: list[Tensor]) -> None:
        new = [weight for weight in parameters if weight.grad is not None and weight not in self._have_stepped]
        with _MakeInHostMemory(new) if new else contextlib.nullcontext():
            optimizer.step()
        self._have_stepped.update(new)
        staying = {weight for weight in parameters if not _move_out(optimizer, weight)}
        if names := [self.names[weight] for weight in new if weight in staying]:
            log.warning(
                f"offload: some optimizer state of {listing(names, 4)} stays on the card, because it is no plain "
                "tensor, or shares its memory. Choose another optimizer if the card runs short."
            )


def _move_out(optimizer: Any, parameter: Tensor) -> bool:
    """Move state that was made in some other way. Returns whether all of it is in host memory now."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)]
    state = tensors([getattr(owner, "state", {}).get(parameter) for owner in (optimizer, *inner)])
    on_card = [tensor for tensor in state if not tensor.is_cpu and tensor.numel() > 1 and not mapped.is_mapped(tensor)]
    for tensor in on_card:
        if _can_move(tensor) and not pytorch.has_aliases(tensor):
            tensor.data = mapped.of(tensor, tensor.device)
    return all(map(mapped.is_mapped, on_card))


class _MakeInHostMemory(TorchFunctionMode):
    """Redirects `zeros_like` and its kin to host memory. Optimizers make their state so, and would fill the card."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self._models = {pytorch.storage_key(tensor) for own in parameters for tensor in tensors((own, own.grad))}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_like = getattr(func, "__name__", "") in _MAKERS and args and pytorch.storage_key(args[0]) in self._models
        return mapped.of(result, result.device) if is_like and not result.is_cpu and _can_move(result) else result

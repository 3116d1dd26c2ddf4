"""What autograd saves for the backward pass, without any copy of an offloaded weight staying on the card."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainkit.base.wrappers import Call
from trainkit.internals import pytorch

Fetch = Callable[[Tensor], Tensor]  # brings a weight to its card, and leaves any other tensor as it is
Casts = Mapping[torch.UntypedStorage, "Cast"]  # by the storage of the result


class Cast:
    """A weight in another type, as autocast makes. The backward pass makes it again, rather than keep it."""

    def __init__(self, weight: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
        self._weight, self._values, self._convert = weight, weight.detach(), convert
        self._version = pytorch.version(weight)
        self._kept: Tensor | None = None

    def keep_if_from(self, changing: Tensor) -> None:
        if self._kept is None and pytorch.storage_key(changing) == pytorch.storage_key(self._values):
            self._kept = self._convert(self._values)

    def again(self, fetch: Fetch) -> Tensor:
        if self._kept is not None:
            return self._kept
        _require_version(self._weight, self._version)
        return self._convert(fetch(self._values))


def _require_version(tensor: Tensor, version: int) -> None:
    """Autograd leaves this check out for tensors that pass through hooks."""
    if pytorch.version(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a tensor of shape {list(tensor.shape)}, in an offloaded module"
        )


class _Saver:
    """Autograd's hooks for saved tensors. What it saves is a function that gives the tensor back."""

    def __init__(self, casts: Casts, fetch: Fetch, outer: tuple[Call, Call] | None) -> None:
        """`outer` hooks, such as those of checkpointing, go on deciding what is kept."""
        self._casts, self._fetch, self._outer = casts, fetch, outer

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        if self._outer:
            return functools.partial(self._outer[1], self._outer[0](tensor))
        if tensor.layout == torch.strided and (cast := self._casts.get(tensor.untyped_storage())):
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: cast.again(self._fetch).as_strided(*geometry)
        kept, version = tensor if tensor.is_leaf else tensor.detach(), pytorch.version(tensor)

        def unchanged() -> Tensor:
            _require_version(kept, version)
            return kept

        return unchanged

    def unpack(self, saved: Callable[[], Tensor]) -> Tensor:
        return self._fetch(saved())


def by_reference(casts: Casts, fetch: Fetch) -> contextlib.AbstractContextManager[Any]:
    """Inside, autograd keeps none of `casts`, and will pass all that it saves through `fetch`."""
    outer = pytorch.saved_tensor_hooks()
    if not torch.is_grad_enabled() or (outer and isinstance(getattr(outer[0], "__self__", None), _Saver)):
        return contextlib.nullcontext()
    saver = _Saver(casts, fetch, outer)
    return torch.autograd.graph.saved_tensors_hooks(saver.pack, saver.unpack)

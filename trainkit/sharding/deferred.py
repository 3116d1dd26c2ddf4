"""Building a model without filling its large weights, in the processes that get their values from the first."""

import contextlib
import functools
import mmap
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from trainkit.base.memory import is_in_file
from trainkit.base.nested import map_tensors, tensors
from trainkit.internals import pytorch

_LARGE = 1 << 14  # elements
aten: Any = torch.ops.aten
_COPIES = pytorch.TO_COPY.overloadpacket, aten.clone, aten.cat, aten.stack  # how loaders convert and merge weights
_OVERWRITES = aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_
_EXPORTS = "numpy", "tolist", "__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__"  # which read with no operator
Writes = tuple[Callable[[UntypedStorage], object], ...]  # which give a storage its values, whatever it held before


class Deferred(pytorch.TorchDispatchMode):
    """Holds back what would write a large parameter. Pages that nothing writes are free.

    Code that reads such a weight gets its true values, which are computed for that one call.
    """

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[int, tuple[Tensor, Writes]] = {}  # by storage, with a tensor over it
        self._sources: set[int] = set()  # the storages that those writes will read

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Call `finish` at the end of the block."""
        hook = nn.modules.module.register_module_parameter_registration_hook(self._registered)
        with hook, loading_in_turn(), _BeforeExport(self._fill), self:
            yield

    def _registered(self, module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if weight is not None and is_large(weight):
            self._waiting.setdefault(pytorch.storage_key(weight), (weight.data, ()))

    def _writes(self, tensor: Tensor) -> Writes:
        return self._waiting.get(pytorch.storage_key(tensor), (None, ()))[1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors((args, kwargs))
        if func.is_view or not inputs:
            return func(*args, **kwargs)
        if pytorch.mutates(func):
            if self._sources.intersection(map(pytorch.storage_key, tensors(pytorch.written(func, args, kwargs)))):
                self._fill_all()
            if self._holds_back(func, args, kwargs):
                return args[0]
        elif (like := large_copy(func, args, kwargs)) is not None and self._are_free(args):
            made, compute = _blank(like), self._later(func, args, kwargs)
            self._add(made, (), lambda out: out.copy_(compute()))
            return made
        elif (unwritten := list(filter(self._writes, inputs))) and all(map(_is_whole, unwritten)):
            return self._later(func, args, kwargs)()
        for each in inputs:
            self._fill(each)
        return func(*args, **kwargs)

    def _holds_back(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if not pytorch.is_in_place(func) or torch.Tag.inplace_view in func.tags or not isinstance(args[0], Tensor):
            return False
        target, others = args[0], args[1:]
        if pytorch.storage_key(target) not in self._waiting or not self._are_free((others, kwargs)):
            return False
        starts_afresh = func.overloadpacket in _OVERWRITES and _is_whole(target)
        if not starts_afresh and not self._writes(target):
            return False
        write = self._later(func, others, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            generator = kwargs.get("generator") or torch.default_generator
            write = functools.partial(_from_state, generator, generator.get_state(), write)
            func(_blank(target), *others, **kwargs)  # so that later draws are those of the first process
        self._add(target, () if starts_afresh else self._writes(target), write)
        return True

    def _are_free(self, arguments: Any) -> bool:
        """Whether keeping these for later takes no memory. If so, they count as kept."""
        real = [each for each in tensors(arguments) if not self._writes(each)]
        if are_free := all(_is_borrowed(each) and is_in_file(each) for each in real):
            self._sources.update(map(pytorch.storage_key, real))
        return are_free

    def _later(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
        """The call on the values that its arguments have now. What it is given comes before those."""
        writes: dict[int, Writes] = {}

        def noted(tensor: Tensor) -> Tensor:
            if not self._writes(tensor):
                return tensor.data
            writes[id(like := _on_meta(tensor))] = self._writes(tensor)
            return like

        def computed(like: Tensor) -> Tensor:
            return _written(_blank(like), writes[id(like)]) if id(like) in writes else like

        args, kwargs = map_tensors(noted, (args, kwargs))
        return lambda *first: func(*first, *map_tensors(computed, args), **map_tensors(computed, kwargs))

    def _add(self, target: Tensor, before: Writes, write: Callable[[Tensor], object]) -> None:
        key, like = pytorch.storage_key(target), _on_meta(target)
        held = self._waiting[key][0] if key in self._waiting else over(target.untyped_storage(), like)
        self._waiting[key] = held, (*before, lambda storage: write(over(storage, like)))

    def _fill(self, tensor: Tensor) -> None:
        _, writes = self._waiting.pop(pytorch.storage_key(tensor), (None, ()))
        if writes:
            _written(tensor, writes)

    def _fill_all(self) -> None:
        self._sources.clear()
        for tensor, _ in list(self._waiting.values()):
            self._fill(tensor)

    def finish(self, model: nn.Module) -> None:
        """Fill what has not become a parameter of the model after all, unless nothing uses it any more."""
        unfilled = set(map(pytorch.storage_key, filter(is_large, model.parameters())))
        for key, (tensor, _) in list(self._waiting.items()):
            if key not in unfilled and pytorch.has_aliases(tensor):
                self._fill(tensor)
        self._waiting = {}


class _BeforeExport(TorchFunctionMode):
    def __init__(self, prepare: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._prepare = prepare

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _EXPORTS:
            self._prepare(args[0])
        return func(*args, **pytorch.all_keywords(func, kwargs))


@contextlib.contextmanager
def loading_in_turn() -> Iterator[None]:
    """Transformers would otherwise convert weights on threads, which no mode reaches."""
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided


def is_large(tensor: Tensor) -> bool:
    return _is_plain(tensor) and tensor.is_floating_point() and tensor.numel() >= _LARGE


def _is_borrowed(tensor: Tensor) -> bool:
    """Whether its memory is not torch's own, as that of a mapped file is not."""
    return _is_plain(tensor) and not tensor.untyped_storage().resizable()


def large_copy(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """If the call converts, copies or joins large tensors on the host: its result, on the meta device."""
    if func.overloadpacket not in _COPIES or pytorch.mutates(func) or not all(map(_is_plain, tensors(args))):
        return None
    if not any(map(is_large, tensors(args))) or str(kwargs.get("device") or "cpu") != "cpu" or kwargs.get("pin_memory"):
        return None
    like = func(*map_tensors(_on_meta, args), **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    return like if like.is_floating_point() else None


def leave_mapping(parameter: Tensor) -> None:
    """Give a mapped weight memory of its own. What is written to a mapping stays until all of its file is unused."""
    if _is_borrowed(parameter) and not pytorch.has_aliases(parameter):
        parameter.data = parameter.data.clone()


def over(storage: UntypedStorage, like: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def _on_meta(tensor: Tensor) -> Tensor:
    return over(UntypedStorage(tensor.untyped_storage().nbytes(), device="meta"), tensor)


def _blank(like: Tensor) -> Tensor:
    """On pages of its own. malloc would give the next weight those that a temporary has just written."""
    pages = mmap.mmap(-1, like.untyped_storage().nbytes(), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return over(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage(), like)


def _is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _written(tensor: Tensor, writes: Writes) -> Tensor:
    with pytorch.without_dispatch_modes(), torch.no_grad():
        for write in writes:
            write(tensor.untyped_storage())
    return tensor


def _from_state(generator: torch.Generator, state: Tensor, write: Callable[[Tensor], object], out: Tensor) -> None:
    now = generator.get_state()
    generator.set_state(state)
    write(out)
    generator.set_state(now)

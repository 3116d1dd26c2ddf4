"""A sharded or narrowed table's `weight`, as the model's own code sees it: whole, and in the type it was built in."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.nested import map_tensors
from trainkit.errors import TrainkitError
from trainkit.internals import pytorch
from trainkit.tables.table import Table

SHAPE = {"shape", "size", "numel", "nelement", "__len__"}
OF_THE_TYPE = {"dtype", "element_size", "new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}
SAME_FOR_A_SHARD = {
    *("device", "layout", "dim", "ndim", "is_floating_point", "is_cpu", "is_cuda", "is_sparse", "is_meta"),
    *("is_leaf", "requires_grad", "requires_grad_", "grad", "__hash__"),
}
Read = Callable[[Table], Tensor]
_tables: dict[int, tuple[Table, Read]] = {}  # by the id of the weight


class _Whole(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        with pytorch.without_subclasses():
            if name in SHAPE:
                table, _ = _tables[id(args[0])]
                args = torch.empty(table.rows, table.width, device="meta"), *args[1:]
            elif name in OF_THE_TYPE:
                args = _without_values(args[0]), *map_tensors(_values, args[1:])
            elif name in ("to", "type_as"):  # a weight after the first place gives only its type and device
                args = _values(args[0]), *map_tensors(_without_values, args[1:])
            elif name == "data" and len(args) == 1:
                return _values(args[0]).detach()  # unlike `data`, this counts changes together with its source
            elif name == "data" and id(args[0]) in _tables and _tables[id(args[0])][0].is_narrowed:
                _refuse_change(_tables[id(args[0])][0])
            elif name not in SAME_FOR_A_SHARD:
                args, kwargs = map_tensors(_values, (args, kwargs))
            return func(*args, **kwargs or {})


def name_of(func: Any) -> str:
    """The name of a torch function, or of the property that it reads or sets."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def _values(tensor: Tensor) -> Tensor:
    if id(tensor) not in _tables:
        return tensor
    table, read = _tables[id(tensor)]
    return read(table)


def _without_values(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=_tables[id(tensor)][0].built_dtype) if id(tensor) in _tables else tensor


def _refuse_change(table: Table) -> None:
    raise TrainkitError(
        f"{table.name} was changed in place in a forward pass or in on_validate, where tables.dtype gives only a copy "
        "of it. Change it in a callback's on_step, or set tables.dtype=null."
    )


def refuse(table: Table) -> Any:
    raise TrainkitError(
        f"The model reads {table.name} directly in training, not only through its module, but each process holds only "
        f"some rows. Call the module, or take {table.path} out of tables.modules."
    )


@contextlib.contextmanager
def seen_whole(tables: Sequence[Table], read: Read) -> Iterator[None]:
    """Inside, these weights look as the model built them. `read` is called only if the model uses their values."""
    copies: dict[Table, tuple[Tensor, int]] = {}

    def read_once(table: Table) -> Tensor:
        if table not in copies or copies[table][0].requires_grad != torch.is_grad_enabled():
            _require_unchanged(copies)
            rows = read(table)
            copies[table] = rows, pytorch.version(rows)
        return copies[table][0]

    classes, outer = [type(table.weight) for table in tables], dict(_tables)
    try:
        for table in tables:
            _tables[id(table.weight)] = table, read_once
            table.weight.__class__ = _Whole
        yield
        _require_unchanged(copies)
    finally:
        for table, original in zip(tables, classes, strict=True):
            table.weight.__class__ = original
        _tables.clear()
        _tables.update(outer)


def _require_unchanged(copies: Mapping[Table, tuple[Tensor, int]]) -> None:
    for table, (rows, version) in copies.items():
        if table.is_narrowed and pytorch.version(rows) != version:
            _refuse_change(table)

"""A sharded table's `weight`, as the model's own code sees it: with the whole table's shape, and its values."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.nested import map_tensors
from trainkit.errors import TrainkitError
from trainkit.internals import pytorch
from trainkit.tables.table import Table

SHAPE = {"shape", "size", "numel", "nelement", "__len__"}
SAME_FOR_A_SHARD = {
    *("device", "dtype", "layout", "dim", "ndim", "element_size", "is_floating_point", "is_cpu", "is_cuda"),
    *("is_sparse", "is_meta", "is_leaf", "requires_grad", "requires_grad_", "grad", "__hash__"),
    *("new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
}
_tables: dict[int, tuple[Table, Callable[[Table], Tensor]]] = {}  # by the id of the weight


class _Whole(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        with pytorch.without_subclasses():
            if name in SHAPE:
                table, _ = _tables[id(args[0])]
                args = torch.empty(table.rows, table.width, device="meta"), *args[1:]
            elif name in ("to", "type_as"):  # a weight after the first place gives only its type and device
                args = _values(args[0]), *args[1:]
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


def refuse(table: Table) -> Any:
    raise TrainkitError(
        f"The model reads {table.name} directly in training, not only through its module, but each process holds only "
        f"some rows. Call the module, or take {table.path} out of tables.modules."
    )


@contextlib.contextmanager
def seen_whole(tables: Sequence[Table], read: Callable[[Table], Tensor]) -> Iterator[None]:
    """Inside, a shard's weight looks like the whole table. `read` is called only if the model uses its values."""
    classes = [type(table.weight) for table in tables]
    try:
        for table in tables:
            _tables[id(table.weight)] = table, read
            table.weight.__class__ = _Whole
        yield
    finally:
        for table, original in zip(tables, classes, strict=True):
            table.weight.__class__ = original
            _tables.pop(id(table.weight), None)

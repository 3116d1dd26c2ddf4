"""What the kernels need and Numba lacks: raw pointers, a float's bits, prefetch, stack space and an atomic counter."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_SECOND_LEVEL = 2  # cache, which can wait for many more lines at once than the first


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def cast(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return cast


floats = _pointer_to(types.float32)
ints = _pointer_to(types.int64)
shorts = _pointer_to(types.uint16)


def _bit_cast(source: Any, target: Any) -> Any:
    @intrinsic
    def cast(_: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(target))

        return target(source), generate

    return cast


as_bits = _bit_cast(types.float32, types.uint32)
as_float = _bit_cast(types.uint32, types.float32)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], pointer), _I32(0), _I32(_SECOND_LEVEL), _I32(1)])

    return types.void(types.int64), generate


def _stack_of(element: Any) -> Any:
    """Scratch memory on the stack. The compiler knows that nothing aliases it, and can keep it in registers."""

    @intrinsic(prefer_literal=True)
    def allocate(_: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            space = cgutils.alloca_once(builder, context.get_value_type(element), size=count.literal_value)
            space.align = 64
            return space

        return types.CPointer(element)(count), generate

    return allocate


stack_floats = _stack_of(types.float32)
stack_counters = _stack_of(types.uint32)


@intrinsic
def take_ticket(_: Any, address: Any) -> Any:
    """Add one to the counter at an address, and return what it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], _I64.as_pointer()), _I64(1), "monotonic")

    return types.int64(types.int64), generate

"""Starting a kernel on an OpenMP team from compiled code. Entering through Python would cost more than a small job."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from qnets.backends.cpu.kernels.jit import I32, I64, kernel, routine, with_globals
from qnets.backends.cpu.kernels.threads import aligned, claim

_body: Any = None  # each launcher is a copy of `_launch` with its own


def shared(function: Callable[..., Any]) -> Any:
    """Compiles function(progress address, scratch address, *arguments) as a kernel with `_launch`'s arguments."""
    launch = with_globals(_launch, _body=routine(function))
    launch.__qualname__ = f"{function.__module__}.{function.__name__}"
    return kernel(launch)


def _launch(progress: np.ndarray, parallel: int, team: int, threads: int, scratch_bytes: int, *arguments: Any) -> None:
    """`parallel` is the address of GOMP_parallel, of whose `team` the first `threads` work; or 0, to work here."""
    stride = scratch_bytes + 63 & -64
    memory = np.empty(128 + threads * stride, np.uint8)
    memory[:8] = 0
    _on_team(parallel, team, _body, progress, memory, (threads, stride), arguments)


@routine
def _take_place(memory: int, threads: int, stride: int) -> int:
    """The address of this thread's scratch, or 0 if enough others are at work. `memory` begins with their count."""
    place = claim(memory)
    return aligned(memory + 8) + place * stride if place < threads else 0


@intrinsic
def _on_team(
    typing: Any, parallel: Any, team: Any, body: Any, progress: Any, memory: Any, places: Any, arguments: Any
) -> Any:
    """Emits task(data), which takes a place and runs `body` with that place's scratch, and has the team call it."""
    kinds = {_take_place: (types.int64,) * 3, body.dispatcher: (types.int64, types.int64, *arguments)}
    signatures = {f: typing.resolve_value_type(f).get_call_type(typing, given, {}) for f, given in kinds.items()}

    def call(context: Any, builder: Any, function: Any, operands: list[Any]) -> Any:
        compiled = function.overloads[signatures[function].args]
        context.add_linking_libs([compiled.library])
        return context.call_internal_no_propagate(builder, compiled.fndesc, signatures[function], operands)[1]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, size, _, *arrays, sizes, rest = values
        addresses = [
            builder.ptrtoint(context.make_array(kind)(context, builder, array).data, I64)
            for kind, array in zip((progress, memory), arrays, strict=True)
        ]
        fields = [*addresses, *cgutils.unpack_tuple(builder, sizes), *cgutils.unpack_tuple(builder, rest)]
        data = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))

        task = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [data.type]), "task")
        task.linkage = "internal"
        inner = ir.IRBuilder(task.append_basic_block())
        counters, *operands = cgutils.unpack_tuple(inner, inner.load(task.args[0]))
        scratch = call(context, inner, _take_place, operands[:3])
        with inner.if_then(cgutils.is_not_null(inner, scratch)):
            call(context, inner, body.dispatcher, [counters, scratch, *operands[3:]])
        inner.ret_void()

        with builder.if_else(cgutils.is_null(builder, start)) as (alone, together):
            with alone:
                builder.call(task, [data])
            with together:
                kind = ir.FunctionType(ir.VoidType(), [task.type, data.type, I32, I32]).as_pointer()
                builder.call(builder.inttoptr(start, kind), [task, data, builder.trunc(size, I32), I32(0)])
        return context.get_dummy_value()

    return types.void(parallel, team, body, progress, memory, places, arguments), emit

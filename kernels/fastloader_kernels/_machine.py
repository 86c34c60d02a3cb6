"""LLVM intrinsics for the few CPU operations that Numba does not expose."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE = 64  # bytes in a cache line
STACK_WORDS = 384


def _multiply_high(_: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(args[0], wide), builder.zext(args[1], wide))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate


def _leading_zeros(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctlz(args[0], cgutils.false_bit)

    return types.int64(types.int64), generate


def _reverse_bits(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitreverse(args[0])

    return types.int64(types.int64), generate


def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


def _array_at(_: Any, address: Any, size: Any, like: Any) -> Any:
    kind = types.Array(like.dtype, 1, "C", aligned=False)  # the tokens of an MDS sample may start at any byte

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, itemsize = context.make_array(kind)(context, builder), args[1].type(like.dtype.bitwidth // 8)
        array.data, array.nitems, array.itemsize = builder.inttoptr(args[0], array.data.type), args[1], itemsize
        array.shape, array.strides = (cgutils.pack_array(builder, [value]) for value in (args[1], itemsize))
        return array._getvalue()

    return kind(types.int64, types.int64, like), generate


def _stack_space(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.IntType(64), STACK_WORDS), ir.IntType(64))

    return types.int64(), generate


def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, second_level, data = word(0), word(2), word(1)
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), read, second_level, data])
        return context.get_dummy_value()

    return types.void(types.int64), generate


def _copy_line(streaming: bool) -> Any:
    def copy(_: Any, out: Any, _i: Any, tokens: Any, _j: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            size = LINE * 8 // min(out.dtype.bitwidth, 32)  # two lines of int64, so as many ids as of int32

            def line_at(kind: Any, array: Any, at: Any) -> Any:
                first = builder.gep(context.make_array(kind)(context, builder, array).data, [at])
                return builder.bitcast(first, ir.VectorType(ir.IntType(kind.dtype.bitwidth), size).as_pointer())

            narrow = tokens.dtype.bitwidth <= out.dtype.bitwidth
            convert = builder.trunc if not narrow else builder.sext if tokens.dtype.signed else builder.zext
            ids = builder.load(line_at(tokens, args[2], args[3]), align=1)
            ids = convert(ids, ir.VectorType(ir.IntType(out.dtype.bitwidth), size))
            store = builder.store(
                ids, line_at(out, args[0], args[1]), align=LINE if streaming else out.dtype.bitwidth // 8
            )
            if streaming:
                store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
            return context.get_dummy_value()

        return types.void(out, types.int64, tokens, types.int64), generate

    return intrinsic(copy)


def _fence(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if builder.module.triple.startswith("x86"):  # on x86, an ordinary fence may not order non-temporal stores
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.sfence"), [])
        builder.fence("release")
        return context.get_dummy_value()

    return types.void(), generate


multiply_high = intrinsic(_multiply_high)  # the upper 64 bits of an unsigned 128-bit product
leading_zeros = intrinsic(_leading_zeros)
reverse_bits = intrinsic(_reverse_bits)
pointer = intrinsic(_pointer)  # casts an integer address to `void *`, for `numba.carray`
array_at = intrinsic(_array_at)  # views `size` items at an address; `like`, an array or scalar type, sets the dtype
stack_space = intrinsic(_stack_space)  # the address of `STACK_WORDS` 64-bit words, valid until the function returns
prefetch = intrinsic(_prefetch)  # prefetches the cache line at an address; safe for invalid addresses
copy_line = _copy_line(False)  # vector copy of ids from `tokens[j:]` into the first `LINE` bytes of `out[i:]`
# The same with a non-temporal store, which bypasses the cache; `out[i]` must be cache-line aligned.
stream_line = _copy_line(True)
fence = intrinsic(_fence)  # makes the stores of `stream_line` visible to other threads

"""LLVM intrinsics for the few CPU operations that Numba does not expose."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE = 16  # int32 values in a cache line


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
            def line_at(kind: Any, array: Any, at: Any) -> Any:
                first = builder.gep(context.make_array(kind)(context, builder, array).data, [at])
                return builder.bitcast(first, ir.VectorType(ir.IntType(kind.dtype.bitwidth), LINE).as_pointer())

            narrow = tokens.dtype.bitwidth <= out.dtype.bitwidth
            convert = builder.trunc if not narrow else builder.sext if tokens.dtype.signed else builder.zext
            ids = builder.load(line_at(tokens, args[2], args[3]), align=tokens.dtype.bitwidth // 8)
            ids = convert(ids, ir.VectorType(ir.IntType(out.dtype.bitwidth), LINE))
            store = builder.store(
                ids, line_at(out, args[0], args[1]), align=out.dtype.bitwidth // 8 * (LINE if streaming else 1)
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
prefetch = intrinsic(_prefetch)  # prefetches the cache line at an address; safe for invalid addresses
copy_line = _copy_line(False)  # `out[i : i + LINE] = tokens[j : j + LINE]`, as vector instructions
# The same with a non-temporal store, which bypasses the cache; `out[i]` must be cache-line aligned.
stream_line = _copy_line(True)
fence = intrinsic(_fence)  # makes the stores of `stream_line` visible to other threads

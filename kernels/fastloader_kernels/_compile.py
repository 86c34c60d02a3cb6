"""Compiles and caches the kernels.

A kernel is single-threaded and releases the GIL. When called from Python, it is compiled on first use for the one
signature given by its annotations. When called from `@njit` code, it is an ordinary generic Numba function.

Numba's disk cache has no lock, does not notice a change to a callee in another file, and ignores the bounds-check
setting. So each signature gets its own cache files, named by a hash of everything that affects the machine code.
Processes that compile at the same time then write identical files, and stale files are never read.
"""

import functools
import gc
import hashlib
import inspect
import types
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import llvmlite.binding
import numba
import numpy as np
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}


def array(dtype: Any, ndim: int = 1, *, writable: bool = False) -> Any:
    """Returns the Numba type of a C-contiguous array. A read-only type also accepts writable arrays."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C", readonly=not writable)


Word = Annotated[Any, numba.types.uint64]
Ints = Annotated[NDArray[np.int64], array(np.int64)]
IntsOut = Annotated[NDArray[np.int64], array(np.int64, writable=True)]
Table = Annotated[NDArray[np.int64], array(np.int64, 2)]
TableOut = Annotated[NDArray[np.int64], array(np.int64, 2, writable=True)]
Flags = Annotated[NDArray[np.bool_], array(np.bool_)]
FlagsOut = Annotated[NDArray[np.bool_], array(np.bool_, writable=True)]
Bytes = Annotated[NDArray[np.uint8], array(np.uint8)]
BytesOut = Annotated[NDArray[np.uint8], array(np.uint8, writable=True)]
Rows = Annotated[NDArray[np.int32], array(np.int32, 2)]
RowsOut = Annotated[NDArray[np.int32], array(np.int32, 2, writable=True)]
MasksOut = Annotated[NDArray[np.bool_], array(np.bool_, 2, writable=True)]
ByteRowsOut = Annotated[NDArray[np.uint8], array(np.uint8, 2, writable=True)]
# These accept any integer dtype. A kernel is compiled once for each combination.
AnyInts = Annotated[NDArray[Any], array]
AnyIntsOut = Annotated[NDArray[Any], functools.partial(array, writable=True)]
AnyRowsOut = Annotated[NDArray[Any], functools.partial(array, ndim=2, writable=True)]

_SCALARS = {int: numba.types.int64, bool: numba.types.boolean}


@functools.cache
def _build_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    cpu = llvmlite.binding.get_host_cpu_name(), numba.config.CPU_NAME, numba.config.CPU_FEATURES
    digest.update(repr((numba.__version__, numba.config.BOUNDSCHECK, cpu)).encode())
    return digest.hexdigest()


def compile_cached(decorator: Any, function: Any, signature: Any, **options: Any) -> Any:
    """Compiles `function` with `numba.njit` or `numba.cfunc`, through the disk cache if it is usable."""
    digest = hashlib.sha256(f"{_build_digest()}{signature}".encode()).hexdigest()[:16]
    renamed = types.FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__name__}_{digest}"
    # Numba makes so many objects that Python would go through its whole heap, with JAX's modules, several times.
    if collecting := gc.isenabled():
        gc.disable()
    try:
        return decorator(signature, cache=True, **options)(renamed)
    except Exception:
        # An unwritable folder, a full disk and a damaged cache entry all raise different exceptions, so catch
        # everything and compile without the cache. An error in the kernel itself is raised again here.
        return decorator(signature, **options)(renamed)
    finally:
        if collecting:
            gc.enable()


class _Kernel:
    def __init__(self, function: Callable[..., Any], *, allocates: bool) -> None:
        functools.update_wrapper(self, function)
        self._function, self._options = function, {**OPTIONS, "_nrt": allocates}
        self._generic = helper(function)
        self._numba_type_ = numba.typeof(self._generic)  # what Numba sees when compiled code calls this
        self._types = [
            _SCALARS.get(p.annotation) or p.annotation.__metadata__[0]
            for p in inspect.signature(function).parameters.values()
        ]
        self._varying = [i for i, t in enumerate(self._types) if not isinstance(t, numba.types.Type)]
        self._compiled: dict[Any, Any] = {}

    def __call__(self, *args: Any) -> Any:
        dtypes = tuple([args[i].dtype for i in self._varying]) if self._varying else ()
        compiled = self._compiled.get(dtypes)
        if compiled is None:
            signature = tuple(t(args[i].dtype) if i in self._varying else t for i, t in enumerate(self._types))
            compiled = compile_cached(numba.njit, self._function, [signature], no_cfunc_wrapper=True, **self._options)
            self._compiled[dtypes] = compiled
        return compiled(*args)

    def __reduce__(self) -> str:
        return self._function.__name__


def kernel(function: Function) -> Function:
    """Decorates a function that can be called from both Python and compiled code."""
    return cast(Function, _Kernel(function, allocates=True))


def lean_kernel(function: Function) -> Function:
    """A `kernel` that allocates no array, and so is compiled without reference counts.

    Those make every slice an atomic operation, which waits for the stores before it. They also slow compilation.
    """
    return cast(Function, _Kernel(function, allocates=False))


def helper(function: Function) -> Function:
    """Decorates a function that can only be called from compiled code."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function))

"""The decorators that make a function a kernel, and the annotations that give its signature.

A kernel is single-threaded and releases the GIL. When called from Python, it is compiled on first use for the one
signature given by its annotations. When called from `@njit` code, it is an ordinary generic Numba function.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from fastloader_kernels._cache import compile_cached

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
# Numba gives each constant a type of its own, and would compile a helper again for it. These have the ordinary types.
ZERO, FALSE = cast(int, np.int64(0)), cast(bool, np.False_)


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
ByteRows = Annotated[NDArray[np.uint8], array(np.uint8, 2)]
ByteRowsOut = Annotated[NDArray[np.uint8], array(np.uint8, 2, writable=True)]
# These accept any integer dtype. A kernel is compiled once for each combination.
AnyInts = Annotated[NDArray[Any], array]
AnyIntsOut = Annotated[NDArray[Any], functools.partial(array, writable=True)]
AnyRowsOut = Annotated[NDArray[Any], functools.partial(array, ndim=2, writable=True)]

_SCALARS = {int: numba.types.int64, bool: numba.types.boolean}


class Kernel:
    def __init__(self, function: Callable[..., Any], *, allocates: bool) -> None:
        functools.update_wrapper(self, function)
        self._function, self._options = function, {**OPTIONS, "no_cfunc_wrapper": True, "_nrt": allocates}
        self._generic = helper(function)
        self._numba_type_ = numba.typeof(self._generic)  # what Numba sees when compiled code calls this
        self._annotations = [p.annotation for p in inspect.signature(function).parameters.values()]
        self._types = [_SCALARS.get(annotation) or annotation.__metadata__[0] for annotation in self._annotations]
        self._varying = [i for i, t in enumerate(self._types) if not isinstance(t, numba.types.Type)]
        self._compiled: dict[Any, Any] = {}

    def __call__(self, *args: Any) -> Any:
        dtypes = tuple([args[i].dtype for i in self._varying]) if self._varying else ()
        return (self._compiled.get(dtypes) or self.compile(dtypes))(*args)

    @property
    def varying(self) -> list[Any]:
        """The annotations of the arguments that accept any dtype."""
        return [self._annotations[i] for i in self._varying]

    def compile(self, dtypes: tuple[Any, ...]) -> Any:
        """Compiles the kernel, or loads it from the cache. `dtypes` has one entry for each of `varying`."""
        chosen = dict(zip(self._varying, dtypes, strict=True))
        signature = tuple(kind(chosen[i]) if i in chosen else kind for i, kind in enumerate(self._types))
        compiled = self._compiled[dtypes] = compile_cached(self._function, signature, self._options)
        return compiled

    def __reduce__(self) -> str:
        return self._function.__name__


def kernel(function: Function) -> Function:
    """Decorates a function that can be called from both Python and compiled code."""
    return cast(Function, Kernel(function, allocates=True))


def lean_kernel(function: Function) -> Function:
    """A `kernel` that allocates no array, and so is compiled without reference counts.

    Those make every slice an atomic operation, which waits for the stores before it. They also slow compilation.
    """
    return cast(Function, Kernel(function, allocates=False))


def helper(function: Function) -> Function:
    """Decorates a function that can only be called from compiled code."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function))

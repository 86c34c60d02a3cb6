"""Compiles every kernel into the cache ahead of time, for `fastloader compile`."""

import importlib
import itertools
import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fastloader_kernels._cache import cache_folder, notice
from fastloader_kernels._compile import AnyInts, AnyIntsOut, Kernel

__all__ = ["cache_folder", "compile_jobs"]

_PLAN_DTYPES = "uint32", "int64"  # of the order of pieces in a packing plan
_COMPACT_DTYPES = "uint8", "int8", "uint16", "int16"  # of compact rows, besides int32


def _kernels() -> list[Kernel]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    members = [value for name in names for value in vars(importlib.import_module(f"{__package__}.{name}")).values()]
    return list(dict.fromkeys(member for member in members if isinstance(member, Kernel)))


def compile_jobs(token_dtypes: Sequence[str]) -> list[Callable[[], object]]:
    """Returns one function for each kernel and signature that tokens of these dtypes can need. Each compiles it."""
    notice.is_due = False  # the caller knows
    token_dtypes = list(dict.fromkeys([*token_dtypes, "int32"]))  # `pack_stream` holds all tokens as int32
    compact = [*(dtype for dtype in _COMPACT_DTYPES if dtype in token_dtypes), "int32"]
    jobs: list[Callable[[], object]] = []
    for kernel in _kernels():
        choices = [
            token_dtypes if kind is AnyInts else _PLAN_DTYPES if kind is AnyIntsOut else compact
            for kind in kernel.varying
        ]
        for dtypes in itertools.product(*choices):
            # Tokens are never copied to compact rows of a narrower dtype, except int32.
            if len(dtypes) < 2 or dtypes[1] == "int32" or np.can_cast(dtypes[0], dtypes[1]):
                jobs.append(partial(kernel.compile, tuple(map(np.dtype, dtypes))))
    return jobs

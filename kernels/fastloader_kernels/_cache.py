"""Compiles a kernel through a cache on disk, and tells the user when compiling takes long.

Numba's default cache does not suit an installed library:

- It writes into the package. Those files outlive `pip uninstall`, and their folder then hides an editable install.
- It ignores a folder that it cannot write to, such as one that was filled when a container image was built.
- It has no lock, does not notice a change to a callee in another file, and ignores the bounds-check setting.

So the kernels are cached outside the package, in a folder named by a hash of everything that affects the machine code,
and each signature gets its own files. Processes that compile at the same time then write identical files, and stale
files are never read. No global setting of Numba is changed.
"""

import contextlib
import functools
import gc
import hashlib
import logging
import os
import threading
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core import caching, codegen
from numba.core.compiler_lock import global_compiler_lock

_QUIET_SECONDS = 1.0


@functools.cache
def _build_digest() -> str:
    digest, config, llvm = hashlib.sha256(), numba.config, llvmlite.binding
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    cpu = llvm.get_process_triple(), config.CPU_NAME or llvm.get_host_cpu_name(), features
    digest.update(repr((numba.__version__, config.BOUNDSCHECK, cpu)).encode())
    return digest.hexdigest()[:16]


def cache_folder() -> str:
    """Where this build's kernels are cached: under `NUMBA_CACHE_DIR`, or else in the user's cache folder."""
    user_folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastloader")
    return os.path.join(numba.config.CACHE_DIR or user_folder, f"kernels-{_build_digest()}")


class _Locator(caching.UserWideCacheLocator):
    @classmethod
    def from_function(cls, function: Any, file: str) -> "_Locator":
        return cls(function, file)  # Numba would first insist on writing to the folder

    def get_cache_path(self) -> str:
        return cache_folder()


class _Files(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class _Cache(caching.FunctionCache):
    """A cache that never raises. A damaged entry is replaced, and without a writable folder nothing is kept."""

    _impl_class = _Files

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling damaged data can raise anything
            with contextlib.suppress(OSError):
                self.flush()

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, result)


class _Notice:
    """Logs one line, once this process has spent `_QUIET_SECONDS` on kernels that were not in the cache."""

    def __init__(self) -> None:
        self.is_due, self._seconds = True, 0.0

    def _log(self) -> None:
        self.is_due = False
        logging.getLogger("fastloader.kernels").warning(
            "Compiling fastloader's kernels. Later runs load them from %s if it is writable; `fastloader compile` "
            "fills it in advance.",
            cache_folder(),
        )

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        started, timer = time.monotonic(), threading.Timer(_QUIET_SECONDS - self._seconds, self._log)
        with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter exits
            if self.is_due:
                timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self._seconds += time.monotonic() - started


notice = _Notice()


def compile_cached(function: Any, signature: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Returns `function` compiled by `numba.njit` for one signature."""
    renamed = types.FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__name__}_{hashlib.sha256(str(signature).encode()).hexdigest()[:16]}"
    dispatcher, cache = numba.njit(**options)(renamed), _Cache(renamed)
    # Numba makes so many objects that Python would go through its whole heap, with JAX's modules, several times.
    if collecting := gc.isenabled():
        gc.disable()
    try:
        with global_compiler_lock:
            if (result := cache.load_overload(signature, dispatcher.targetctx)) is not None:
                dispatcher.add_overload(result)
            else:
                with notice.compiling():
                    dispatcher.compile(signature)
                cache.save_overload(signature, dispatcher.overloads[signature])
    finally:
        if collecting:
            gc.enable()
    dispatcher.disable_compile()
    return dispatcher

"""Errors that a user can cause, and the argument checks that raise them."""

import contextlib
import importlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
MAX_COUNT = 2**62


class FastloaderError(Exception):
    """The base of every error that a user can cause. Each one also derives from the matching built-in error."""


class BadValueError(FastloaderError, ValueError):
    pass


class BadTypeError(FastloaderError, TypeError):
    pass


class OutOfRangeError(BadValueError, IndexError):
    pass


class StorageError(FastloaderError, OSError):
    pass


class MissingFileError(StorageError, FileNotFoundError):
    pass


class ExistsError(StorageError, FileExistsError):
    pass


class AccessError(StorageError, PermissionError):
    pass


class ChangedError(StorageError):
    """A file is not the version that was opened."""


class ForkError(StorageError):
    pass


class OutageError(StorageError):
    """An object store kept failing. `time` is the `time.monotonic()` at which the request was abandoned."""

    time = 0.0


class MissingPackageError(FastloaderError, ImportError):
    pass


def check_int(name: str, value: Any, low: int = 1, high: int = MAX_COUNT) -> int:
    """Checks that `value` is an integer from `low` to `high`, inclusive, and returns it as a plain int."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise BadTypeError(f"{name} must be an integer, but is {value!r}.")
    number = operator.index(value)
    if number < low:
        raise BadValueError(f"{name} must be at least {low}, but is {number}.")
    if number > high:
        raise BadValueError(f"{name} must be at most {high}, but is {number}.")
    return number


def check_optional_int(name: str, value: Any, low: int = 1, high: int = MAX_COUNT) -> int | None:
    return None if value is None else check_int(name, value, low, high)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise BadTypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def check_seed(seed: Any) -> int:
    return check_int("seed", seed, 0, 2**64 - 1)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise BadValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")
    return value


def require(module: str, purpose: str, package: str) -> Any:
    """Imports an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(f"{purpose} needs {module} ({error}). Run: pip install {package}") from error


@contextlib.contextmanager
def file_errors(path: object, remedy: str = "Check the path and its permissions.") -> Iterator[None]:
    """Turns an `OSError` into a `FastloaderError`, with the file's name and the same `errno`."""
    try:
        yield
    except FastloaderError:
        raise
    except OSError as error:
        kinds = {FileNotFoundError: MissingFileError, FileExistsError: ExistsError, PermissionError: AccessError}
        ours = kinds.get(type(error), StorageError)(f"{path}: {error.strerror or error}. {remedy}")
        ours.errno = error.errno
        raise ours from error

"""Pickles values that refer to JAX devices, which cannot be pickled themselves, by each device's platform and id."""

import io
import pickle
from typing import Any

import jax

from fastloader.errors import BadValueError


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        return (value.platform, value.id) if isinstance(value, jax.Device) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: tuple[str, int]) -> Any:
        platform, number = name
        try:
            return next(device for device in jax.devices(platform) if device.id == number)
        except (RuntimeError, StopIteration):
            raise BadValueError(
                f"This was pickled for the device {platform}:{number}, which this process does not have. Pickle the "
                "sampler instead, and make the loader here."
            ) from None


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()

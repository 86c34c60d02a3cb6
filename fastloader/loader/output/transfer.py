"""Sends one host array to this process's devices, by the same route on every backend and with no communication.

Every public way to place an array works out its shapes and shardings again, holding the GIL, and then calls jaxlib's
`batched_device_put`. The *direct* route works them out once and makes that call itself. The call has no stability
promise, so it is used only after it has reproduced the result of the *public* route.

On either route jaxlib keeps a reference to the host array until it has finished reading it. So a pooled buffer is not
reused while a transfer is still running.
"""

import functools
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from fastloader.errors import check_choice

Put = Callable[[NDArray[Any]], jax.Array]
Regions = Mapping[Any, tuple[slice, ...]]  # for each of this process's devices, its part of the host array

_VARIABLE = "FASTLOADER_PLACEMENT"


def wants_direct_route() -> bool:
    return check_choice(_VARIABLE, os.environ.get(_VARIABLE) or "direct", ("direct", "public")) == "direct"


def public_put(spec: jax.ShapeDtypeStruct, regions: Regions, *, committed: bool) -> Put:
    """Makes arrays of `spec` with one public call each.

    `make_array_from_callback` is the fastest such call, and unlike `device_put` it never runs a collective.
    """
    shape, sharding, device = spec.shape, spec.sharding, next(iter(regions))

    def uncommitted(host: NDArray[Any]) -> jax.Array:
        with jax.default_device(device):  # like the result of `jax.device_put(x)`, which jit may move to another device
            return jax.device_put(host)  # type: ignore[no-any-return]

    if not committed:
        return uncommitted
    if len(sharding.device_set) == 1 and sharding.memory_kind != device.default_memory().kind:
        return lambda host: jax.device_put(host, sharding)  # only this call records the memory in the array's type
    # JAX asks for a device's part by its index in the global array. Slices are not hashable before Python 3.12.
    indices = sharding.addressable_devices_indices_map(shape)
    by_start = {_starts(indices[device]): region for device, region in regions.items()}
    is_global = sharding.is_fully_replicated or regions == indices

    def put(host: NDArray[Any]) -> jax.Array:
        if is_global:
            return jax.make_array_from_callback(shape, sharding, host.__getitem__)
        return jax.make_array_from_callback(shape, sharding, lambda index: host[by_start[_starts(index)]])

    return put


def _starts(index: Any) -> tuple[int | None, ...]:
    return tuple([axis.start for axis in index])


def _shortest(region: tuple[slice, ...]) -> Any:
    """NumPy takes a lone slice in half the time of a tuple."""
    return region[0] if all(axis == slice(None) for axis in region[1:]) else region


def _facts(array: jax.Array) -> tuple[Any, ...]:
    shards = [(s.device, s.index, s.data.sharding, jax.device_get(s.data).tobytes()) for s in array.addressable_shards]
    return jax.typeof(array), array.sharding, array.committed, shards


@functools.cache
def _warn_once(reason: str) -> None:
    logging.getLogger("fastloader").warning(
        "With this version of JAX, fastloader's direct placement %s. The batches are the same, but are placed more "
        "slowly, through JAX's public functions. Set %s=public to choose that without this warning.",
        reason,
        _VARIABLE,
    )


def direct_put(public: Put, regions: Regions, shape: tuple[int, ...], dtype: Any, *, x64: bool) -> Put:
    """Returns a faster function that does what `public` does for host arrays of this shape, or else `public` itself."""
    # Random values, because a real field may be the same on every device, which would hide a mix-up.
    host = np.random.default_rng(0).integers(2 if dtype == np.bool_ else 100, size=shape, dtype=np.int8).astype(dtype)
    with jax.ensure_compile_time_eval():  # the first batch may be taken while a function is traced
        model = public(host)
    kind, sharding, committed = jax.typeof(model), model.sharding, model.committed
    devices = [shard.device for shard in model.addressable_shards]
    indices = [_shortest(regions[device]) for device in devices]
    is_whole = host[indices[0]].shape == shape
    try:
        from jaxlib.xla_client import batched_device_put

        def put(array: NDArray[Any]) -> jax.Array:
            shards = [array] * len(devices) if is_whole else list(map(array.__getitem__, indices))
            result: jax.Array = batched_device_put(kind, sharding, shards, devices, committed, enable_x64=x64)
            return result

        with jax.transfer_guard("allow"):  # the check reads both arrays back
            if _facts(put(host)) == _facts(model):
                return put
        _warn_once("gave another result")
    except Exception as error:
        _warn_once(f"raised {type(error).__name__}")
    return public

"""`check_hosts`: a collective that compares every host's data and settings.

Hosts first gather a digest of each other's settings. Only if two differ is anything larger sent.
"""

import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from fastloader.errors import BadValueError, FastloaderError
from fastloader.samplers.base import Sampler
from fastloader.samplers.evidence import corpora_behind, evidence_of
from fastloader.samplers.exclude import Exclude
from fastloader.samplers.mix.sampler import Mix
from fastloader.samplers.sources import layers_of, sources_of
from fastloader.state.compare import plain

Gather = Callable[[bytes], list[bytes]]

_FAILURE = "failure"
# What follows this in a path says how the corpus is stored. Such entries are compared only if both hosts have them.
_STORED = " as stored "


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield path, value
        return
    for name, inner in value.items():
        yield from _flattened(inner, f"{path}.{name}" if path else name)


def _settings_of(sampler: Sampler) -> dict[str, Any]:
    """Unlike a state, these cover the phases and exclusions that are still to come."""
    for corpus in corpora_behind(sampler, 0).values():
        corpus.extents.check_unchanged()
    found = dict(_flattened(plain(sampler.identity(0)), ""))
    for name, layer in layers_of(sampler):
        prefix = "" if name is None else f"sources.{name.replace('/', '.sources.')}."
        found[f"{prefix}classes"] = [*found.get(f"{prefix}classes", []), type(layer).__name__]
        if isinstance(layer, Mix):
            found |= {f"{prefix}weights": layer.describe_weights(), f"{prefix}the order of sources": list(layer.names)}
        elif isinstance(layer, Exclude):
            found[f"{prefix}excluded"] = sorted([*found.get(f"{prefix}excluded", []), layer.description])
    for name, source in sources_of(sampler, 0).items():
        for path, value in evidence_of(source.sampler, 0).items():
            condition, colon, digest = value.partition(":") if isinstance(value, str) else ("", "", "")
            key = path if name is None else f"sources.{name}.{path}"
            found |= {f"{key}{_STORED}{condition}": digest} if colon else {key: value}
    return found


def _gather_with_jax(data: bytes) -> list[bytes]:
    sizes = multihost_utils.process_allgather(np.int32(len(data))).tolist()
    padded = multihost_utils.process_allgather(np.frombuffer(data.ljust(max(1, *sizes)), np.uint8))
    return [own[:size].tobytes() for own, size in zip(padded, sizes, strict=True)]


def _collective(world_size: int) -> tuple[int, Gather]:
    """This host's number, and a function that gives what every host passes to it."""
    if jax.distributed.is_initialized():
        return jax.process_index(), _gather_with_jax
    if (peers := sys.modules.get("torch.distributed")) and peers.is_available() and peers.is_initialized():

        def gather(data: bytes) -> list[bytes]:
            peers.all_gather_object(found := [b""] * peers.get_world_size(), data)
            return found

        return peers.get_rank(), gather
    if world_size > 1:
        raise BadValueError(
            f"check_hosts() cannot reach the others of world_size={world_size}. First call "
            "jax.distributed.initialize() or torch.distributed.init_process_group()."
        )
    return 0, lambda data: [data]


def _differences(first: dict[str, Any], other: dict[str, Any], host: int) -> list[str]:
    paths = [path for path in {**first, **other} if _STORED not in path or (path in first and path in other)]
    return [
        f"{path.partition(_STORED)[0]} is {first.get(path)!r:.200} on host 0, "
        f"but {other.get(path)!r:.200} on host {host}"
        for path in paths
        if first.get(path) != other.get(path)
    ]


def _check_settings(sampler: Sampler, loader_settings: dict[str, Any], me: int, gather: Gather) -> None:
    try:
        settings = {**loader_settings, **_settings_of(sampler)}
    except FastloaderError as error:  # the others are waiting, so it must be raised on all
        settings = {_FAILURE: str(error)}
    text = json.dumps(settings).encode()
    digests = gather(hashlib.sha256(text).digest())
    if _FAILURE not in settings and len(set(digests)) == 1:
        return
    first = None
    for host in sorted({digests.index(digest) for digest in digests}):
        own = json.loads(gather(text if host == me else b"")[host])
        if _FAILURE in own:
            raise BadValueError(f"Host {host} cannot read its data: {own[_FAILURE]}")
        if found := _differences(first := first or own, own, host):
            more = f", and {len(found) - 5} more" if len(found) > 5 else ""
            raise BadValueError(
                f"The hosts differ: {'; '.join(found[:5])}{more}. Give every host the same data and settings, the "
                "same seed too: the loader gives each its own rows."
            )


def check_hosts(sampler: Sampler, loader_settings: dict[str, Any], rank: int, world_size: int) -> None:
    me, gather = _collective(world_size)
    _check_settings(sampler, {**loader_settings, "world_size": world_size}, me, gather)
    # Hosts may share a rank, as they do under model parallelism.
    if missing := sorted(set(range(world_size)) - set(map(int, gather(b"%d" % rank)))):
        raise BadValueError(
            f"No host has rank={missing[0]} of world_size={world_size}, so its rows would be lost. Check the ranks."
        )

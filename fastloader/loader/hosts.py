"""`check_hosts`: a collective that compares every host's data and settings.

Hosts first gather a digest of each other's settings. Only if two differ is anything larger sent.
"""

import hashlib
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from fastloader.errors import BadValueError, FastloaderError
from fastloader.samplers.base import Sampler
from fastloader.samplers.rows.piece_sampler import check_and_sample
from fastloader.samplers.tree import evidence_of, is_lasting, sources_of, under, walk
from fastloader.state.compare import plain
from fastloader.state.fingerprint import Digest, Fingerprint, listed

Gather = Callable[[bytes], list[bytes]]

_FAILURE = "failure"


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield path, value
        return
    for name, inner in value.items():
        yield from _flattened(inner, f"{path}.{name}" if path else name)


def _fingerprint(sampler: Sampler, loader_settings: dict[str, Any]) -> Fingerprint:
    """Unlike a state's, it covers the sources, phases and exclusions that are still to come."""
    check_and_sample(sampler)
    # Flat, because a comparison of trees skips the sources that have given no row.
    settings = {**loader_settings, **dict(_flattened(plain(sampler.identity(0)), ""))}
    evidence: dict[str, Any] = {}
    to_come: dict[str, list[str]] = defaultdict(list)
    for name, inner, _ in walk(sampler, enter=is_lasting):
        prefix = "" if name is None else f"sources.{name}."
        settings.setdefault(f"{prefix}classes", []).append(type(inner).__name__)
        for key, value in inner.__traits__().settings_to_come.items():
            to_come[prefix + key].append(value)
        if (data := inner.__traits__().data) is not None:
            evidence |= {prefix + key: value for key, value in data(0).items()}
    # Several wrappers of one source may have the same setting, and their order does not matter.
    settings |= {key: " and ".join(sorted(values)) for key, values in to_come.items()}
    for name, source, _ in sources_of(sampler, 0):
        found = evidence_of(source, 0)
        evidence |= found if name is None else under(f"sources.{name}", found)
    return Fingerprint(settings, evidence)


def _gather_with_jax(data: bytes) -> list[bytes]:
    sizes = multihost_utils.process_allgather(np.int32(len(data))).tolist()
    padded = multihost_utils.process_allgather(np.frombuffer(data.ljust(max(1, *sizes)), np.uint8))
    return [own[:size].tobytes() for own, size in zip(padded, sizes, strict=True)]


def _collective(world_size: int, uses_jax: bool) -> tuple[int, Gather]:
    """Returns this host's number, and a function that returns the bytes that each host passes to it."""
    if jax.distributed.is_initialized():
        return jax.process_index(), _gather_with_jax
    if (peers := sys.modules.get("torch.distributed")) and peers.is_available() and peers.is_initialized():

        def gather(data: bytes) -> list[bytes]:
            peers.all_gather_object(found := [b""] * peers.get_world_size(), data)
            return found

        return peers.get_rank(), gather
    if uses_jax and jax.process_count() > 1:  # the processes of a TPU pod know each other without jax.distributed
        return jax.process_index(), _gather_with_jax
    if world_size > 1:
        raise BadValueError(
            f"check_hosts() cannot reach the others of world_size={world_size}. First call "
            "jax.distributed.initialize() or torch.distributed.init_process_group()."
        )
    return 0, lambda data: [data]


def _check_settings(sampler: Sampler, loader_settings: dict[str, Any], me: int, gather: Gather) -> None:
    try:
        mine = _fingerprint(sampler, loader_settings)
    except FastloaderError as error:  # the others are waiting, so it must be raised on all
        mine = Fingerprint({_FAILURE: str(error)}, {})
    text = json.dumps([mine.settings, mine.stored_evidence()]).encode()
    digests = gather(hashlib.sha256(text).digest())
    if _FAILURE not in mine.settings and len(set(digests)) == 1:
        return
    first = None
    for host in sorted({digests.index(digest) for digest in digests}):
        other = Fingerprint.load(*json.loads(gather(text if host == me else b"")[host]))
        if _FAILURE in other.settings:
            raise BadValueError(f"Host {host} cannot read its data: {other.settings[_FAILURE]}")
        first = first or other
        if found := [
            f"{'.'.join(path)} is {_shown(was)} on host 0, but {_shown(now)} on host {host}"
            for path, was, now in first.differences(other)
        ]:
            raise BadValueError(
                f"The hosts differ: {listed(found)}. Give every host the same data and settings, the same seed too: "
                "the loader gives each its own rows."
            )


def _shown(value: Any) -> str:
    return f"{value.value if isinstance(value, Digest) else value!r:.200}"


def check_hosts(
    sampler: Sampler, loader_settings: dict[str, Any], rank: int, world_size: int, *, uses_jax: bool
) -> None:
    """Without `uses_jax`, it starts no JAX backend, which would take a PyTorch program's GPU memory."""
    me, gather = _collective(world_size, uses_jax)
    _check_settings(sampler, {**loader_settings, "world_size": world_size}, me, gather)
    # Several hosts may have one rank, as they do under model parallelism.
    if missing := sorted(set(range(world_size)) - set(map(int, gather(b"%d" % rank)))):
        raise BadValueError(
            f"No host has rank={missing[0]} of world_size={world_size}, so its rows would be lost. Check the ranks."
        )

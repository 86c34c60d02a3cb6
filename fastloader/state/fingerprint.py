"""`Fingerprint`: what a saved state or another host knows of the data and settings, and how two of them differ.

Its *settings* are a tree of plain JSON, and must match exactly. Its *evidence* is stronger, but depends on how the data
is stored, so an entry is compared only if both sides have it. More evidence can therefore be added without refusing
older states. Evidence is a flat dict, whose keys are paths such as "sources.web.corpus.shard_order".
"""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

SOURCE_INDEX = "source_index"  # ends the key of the evidence that says where a source is listed in its mixture


@dataclasses.dataclass(frozen=True)
class Digest:
    """Evidence that says something only under a condition, such as that the shards have the same sizes.

    Both `condition` and `value` are hashes. `change` describes, for a message, what another value means.
    """

    condition: str
    value: str
    change: str = dataclasses.field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.condition}:{self.value}"


class Difference(NamedTuple):
    path: tuple[str, ...]
    was: Any
    now: Any

    def __str__(self) -> str:
        name = ".".join(self.path)
        if isinstance(self.now, Digest):
            return f"{name.rpartition('.')[0]} {self.now.change}"
        was, now = ("set" if isinstance(value, Mapping) else f"{value!r:.200}" for value in (self.was, self.now))
        return f"{name} was {was} but is {now}"


class Fingerprint(NamedTuple):
    settings: Mapping[str, Any]
    evidence: Mapping[str, Any]

    def stored_evidence(self) -> str:
        """One string, because the entries change from step to step, and checkpoints need a constant tree structure."""
        return json.dumps(self.evidence, default=str)

    @staticmethod
    def load(settings: Mapping[str, Any], stored_evidence: str) -> "Fingerprint":
        """Raises `TypeError` or `ValueError` if the evidence is damaged."""
        if not isinstance(evidence := json.loads(stored_evidence), dict):
            raise ValueError(stored_evidence)
        for key, value in evidence.items():
            if isinstance(value, str) and (found := re.fullmatch("([0-9a-f]{16}):(.*)", value, re.S)):
                evidence[key] = Digest(*found.groups())
        return Fingerprint(settings, evidence)

    def differences(self, now: "Fingerprint") -> Iterator[Difference]:
        """Yields the settings that differ in `now`, and then the evidence."""
        yield from _differences(self.settings, now.settings, ())
        for key, value in now.evidence.items():
            was = self.evidence.get(key, value)
            is_comparable = not isinstance(value, Digest) or getattr(was, "condition", None) == value.condition
            if is_comparable and was != value:
                yield Difference((key,), was, value)


def _decided_nothing(settings: Any) -> bool:
    """True of a source that has given no row yet, or is not there at all."""
    return settings is None or (isinstance(settings, Mapping) and settings.get("rows_given") == 0)


def _differences(was: Any, now: Any, path: tuple[str, ...]) -> Iterator[Difference]:
    if _decided_nothing(was) and _decided_nothing(now):
        return
    if isinstance(was, Mapping) and isinstance(now, Mapping):
        for name in {**was, **now} if was.get("sampler") == now.get("sampler") else ["sampler"]:
            yield from _differences(was.get(name), now.get(name), (*path, str(name)))
    elif was != now:
        yield Difference(path, was, now)


def listed(differences: list[Any]) -> str:
    """Joins the first five for a message."""
    texts = list(dict.fromkeys(map(str, differences)))
    return "; ".join(texts[:5]) + (f", and {len(texts) - 5} more" if len(texts) > 5 else "")

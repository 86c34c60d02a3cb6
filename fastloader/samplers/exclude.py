"""`Exclude`: blanks documents from some row on, and leaves every other token where it was.

It wraps a copy of its sampler in which the token samplers carry the exclusions. So documents are blanked before any
wrapper in between sees or moves them, and the original sampler is unchanged.
"""

import hashlib
from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from typing import Any

import numpy as np

from fastloader.corpus.views import checked_ids
from fastloader.errors import BadTypeError, BadValueError, check_int
from fastloader.samplers.assignments import fixed, same_shapes
from fastloader.samplers.base import Arrays, Ints, Sampler, check_sampler, copy_with, has_built_in_fill
from fastloader.samplers.mix.sampler import Mix
from fastloader.samplers.per_epoch import PerEpoch
from fastloader.samplers.preferences import Preferences
from fastloader.samplers.rows.exclusions import Exclusions
from fastloader.samplers.rows.token_sampler import PieceSampler
from fastloader.samplers.sources import Source, named, sources_of, within
from fastloader.samplers.wrappers import Wrapper


def _by_source(documents: Any, outer: str | None = None) -> dict[Any, Any]:
    if not isinstance(documents, Mapping):
        return {outer: documents}
    found: dict[Any, Any] = {}
    for name, own in documents.items():
        found |= _by_source(own, within(outer, name) if isinstance(name, str | None) else name)
    return found


def _ranges(name: str | None, source: Source, given: Any) -> Ints:
    """The tokens of the given documents, as `Exclusions` takes them."""
    sampler, what = source.sampler, type(source.sampler).__name__ + ("" if name is None else f" of source {name!r}")
    if isinstance(sampler, PerEpoch):
        raise BadTypeError(
            f"The {what} has other documents in each epoch. Use Exclude inside make_sampler, from the next epoch on."
        )
    if not isinstance(sampler, PieceSampler):
        raise BadTypeError(f"Exclude cannot tell where the {what} puts its documents. Blank them in its fill().")
    if "loss_mask" not in sampler.fields:
        raise BadValueError(
            f"The {what} has no loss_mask, so padding would be learned. Make it with segments=True or, for Windows, "
            "pad=True. In a run that has begun, select the good documents of loader.remaining(step) instead."
        )
    documents = sampler.contents.require_documents("Exclude")
    given = sorted(given) if isinstance(given, AbstractSet) else given
    ids = np.asarray(checked_ids(sampler.contents, given, documents.count, "Exclude"), np.int64)
    ids = np.unique(np.append(ids, ids ^ 1) if isinstance(sampler, Preferences) else ids)
    if len(ids) * 4096 < documents.count:  # a few documents, of a corpus whose offsets may never be loaded whole
        edges = np.array([documents.entries(i, i + 2) for i in ids.tolist()], np.int64).reshape(-1, 2)
    else:
        edges = np.stack([documents.offsets[ids], documents.offsets[ids + 1]], axis=1)
    edges = edges[edges[:, 0] < edges[:, 1]]
    return np.column_stack([edges, np.full(len(edges), source.n_rows)])


def _around(wrapper: Wrapper, inner: Sampler) -> Wrapper:
    return copy_with(wrapper, **{key: inner for key, value in vars(wrapper).items() if value is wrapper.sampler})


class _Probe(Wrapper):
    def __init__(self, sampler: Sampler) -> None:
        super().__init__(sampler)
        self.asked: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        self.asked.update(row_numbers.tolist())
        super().fill(row_numbers, out)


def _check_passes_rows_on(wrapper: Wrapper) -> None:
    """A user's wrapper that reaches its sampler in some other way would bypass the copy, and blank nothing."""
    _around(wrapper, probe := _Probe(wrapper.sampler)).rows([1])
    if probe.asked != {1}:
        raise BadTypeError(
            f"Exclude cannot reach through {type(wrapper).__name__}, whose fill() does not pass its row numbers on to "
            "super().fill() or self.sampler. Make it do that, or put Exclude inside it."
        )


def _excluding(sampler: Sampler, ranges: Mapping[str | None, Ints], name: str | None = None) -> Sampler:
    if isinstance(sampler, Wrapper):
        if not has_built_in_fill(sampler):
            _check_passes_rows_on(sampler)
        return _around(sampler, _excluding(sampler.sampler, ranges, name))
    if isinstance(sampler, Mix):
        return sampler.with_sources([_excluding(s, ranges, within(name, own)) for own, s, _ in sampler.shares(0)])
    if not isinstance(sampler, PieceSampler) or name not in ranges:
        return sampler
    earlier = [sampler.exclusions.ranges] if sampler.exclusions else []
    return sampler.with_exclusions(Exclusions(np.concatenate([*earlier, ranges[name]]), sampler.contents.n_tokens))


@fixed("description", fields=same_shapes)
class Exclude(Wrapper):
    """From row `from_row` of `sampler` on, the tokens of some documents are `pad_id`, and are not learned.

    Segments, positions and all other tokens stay where they were, so nothing repeats. It can be added when a run
    resumes, if `from_row` has not been reached. To exclude more later, wrap it in another.

    Args:
        documents: ids, or a bool for each document. Around a `Mix`, `{source: ids}`.
    """

    def __init__(self, sampler: Sampler, documents: Any, *, from_row: int = 0) -> None:
        self.from_row = check_int("from_row", from_row, 0)
        sources, given = sources_of(check_sampler("sampler", sampler), self.from_row), _by_source(documents)
        if None in given and None not in sources:
            raise BadTypeError(
                f"Around a Mix, documents must be {{source: ids}}, as in {{{next(iter(sources))!r}: [7]}}."
            )
        found = {name: _ranges(name, named(sources, name, "documents"), ids) for name, ids in given.items()}
        ranges = {name: own for name, own in found.items() if len(own)}
        super().__init__(_excluding(sampler, ranges))
        digest = hashlib.sha256()
        for name in sorted(ranges, key=str):
            digest.update(repr(name).encode() + ranges[name][:, :2].tobytes())
        count = sum(map(len, ranges.values()))
        self.description = f"{count} documents ({digest.hexdigest()[:16]}) from row {self.from_row}" if count else ""

    def identity(self, n_rows: int) -> dict[str, Any]:
        inner = super().identity(n_rows)
        if n_rows <= self.from_row or not self.description:
            return inner
        earlier = str(inner["excluded"]).split("; ") if "excluded" in inner else []
        return {**inner, "excluded": "; ".join(sorted([*earlier, self.description]))}

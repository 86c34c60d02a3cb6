"""`Exclude`: blanks documents from some row on, and leaves every other token where it was.

It wraps a copy of its sampler in which the token samplers carry the exclusions. So documents are blanked before any
wrapper in between sees or moves them, and the original sampler is unchanged.
"""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from collections.abc import Set as AbstractSet
from typing import Any

import numpy as np

from fastloader.arrays import digest_of
from fastloader.corpus.copies import Copies
from fastloader.corpus.document_ids import checked_ids
from fastloader.errors import MAX_COUNT, BadTypeError, BadValueError, check_flag, check_int
from fastloader.fixed import fixed
from fastloader.ranges import disjoint, overlaps
from fastloader.samplers.base import Arrays, Ints, Node, Sampler, check_sampler
from fastloader.samplers.rows.exclusions import Exclusions
from fastloader.samplers.rows.piece_sampler import PieceSampler
from fastloader.samplers.settings import same_shapes
from fastloader.samplers.traits import Traits, is_built_in
from fastloader.samplers.tree import is_lasting, named, rebuilt, sources_of, walk, within
from fastloader.samplers.wrappers import Wrapper
from fastloader.state.fingerprint import Digest

_MOVED = (
    "holds other copies of the excluded documents, as happens when sources that shared a file or array no longer do, "
    "or the reverse"
)


def _by_source(documents: Any, outer: str | None = None) -> dict[Any, Any]:
    if not isinstance(documents, Mapping):
        return {outer: documents}
    found: dict[Any, Any] = {}
    for name, own in documents.items():
        found |= _by_source(own, within(outer, name) if isinstance(name, str | None) else name)
    return found


def _what(source: Node) -> str:
    return type(source.sampler).__name__ + ("" if source.source is None else f" of source {source.source!r}")


def _blankable(source: Node, what: str) -> PieceSampler:
    if not is_lasting(sampler := source.sampler):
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
    return sampler


def _ranges(source: Node, given: Any) -> Ints:
    """Returns the ranges of tokens that the given documents cover, in the form that `Exclusions` takes."""
    sampler = _blankable(source, _what(source))
    documents = sampler.contents.require_documents("Exclude")
    given = sorted(given) if isinstance(given, AbstractSet) else given
    return _covered(
        sampler, np.asarray(checked_ids(sampler.contents, given, documents.count, "Exclude")), source.n_rows
    )


def _covered(sampler: PieceSampler, ids: Ints, from_row: int) -> Ints:
    documents, ids = sampler.contents.require_documents("Exclude"), ids.astype(np.int64, copy=False)
    ids = np.sort(np.append(ids, ids ^ 1) if sampler.__traits__().sides == 2 else ids)
    ids = ids[np.diff(ids, prepend=-1) > 0]  # many times as fast as np.unique
    if len(ids) * 4096 < documents.count:  # a few documents, of a corpus whose offsets may never be loaded whole
        edges = np.array([documents.entries(i, i + 2) for i in ids.tolist()], np.int64).reshape(-1, 2)
    else:
        edges = np.stack([documents.offsets[ids], documents.offsets[ids + 1]], axis=1)
    edges = edges[edges[:, 0] < edges[:, 1]]
    return np.column_stack([edges, np.full(len(edges), from_row)])


def _copies(sampler: Sampler, sources: list[Node], ranges: Mapping[str | None, Ints]) -> Iterator[tuple[Node, Ints]]:
    """Yields each source that has rows to come and holds tokens of `ranges`, with its own ranges of them."""
    plain = {i: node.sampler for i, node in enumerate(sources) if isinstance(node.sampler, PieceSampler)}
    copies, numbers = Copies([own.contents.extents for own in plain.values()]), list(plain)
    names = {i: sources[numbers[i]].source for i in copies.shared}
    if stored := [copies.stored(i, *ranges[name].T[:2]) for i, name in names.items() if name in ranges]:
        _, starts, stops = disjoint(*np.concatenate(stored, axis=1))
        in_the_end = sources_of(sampler, MAX_COUNT)
        for i in copies.shared:
            if (source := sources[numbers[i]]).n_rows < in_the_end[numbers[i]].n_rows:
                firsts, ends = copies.holding(i, starts, stops)
                if len(firsts):
                    yield source, np.column_stack([firsts, ends, np.full(len(firsts), source.n_rows)])


def _with_copies(sampler: Sampler, sources: list[Node], ranges: Mapping[str | None, Ints]) -> dict[str | None, Ints]:
    found = dict(ranges)
    for source, own in _copies(sampler, sources, ranges):
        named(sources, source.source, "documents")  # refuses a name that two sources have
        inner = _blankable(source, f"{_what(source)}, which holds a copy of an excluded document,")
        if inner.__traits__().one_document:  # its rows are excluded whole
            offsets = inner.contents.require_documents("Exclude").offsets
            own = _covered(inner, overlaps(offsets[:-1], offsets[1:], *own.T[:2]).intervals, source.n_rows)
        found[source.source] = np.concatenate([found.get(source.source, own[:0]), own])
    if unseen := [_what(node) for node in sources if not isinstance(node.sampler, PieceSampler)]:
        logging.getLogger("fastloader").warning(
            "Exclude cannot look for copies in the %s. Exclude any that it holds inside it.", ", or the ".join(unseen)
        )
    return found


def _warn_of_copies(sampler: Sampler, sources: list[Node], ranges: Mapping[str | None, Ints]) -> None:
    left = []
    for source, own in _copies(sampler, sources, ranges):
        earlier = source.sampler.exclusions if isinstance(source.sampler, PieceSampler) else None
        blanked = np.concatenate([ranges.get(source.source, own[:0]), earlier.ranges if earlier else own[:0]])
        starts, stops = own[np.argsort(own[:, 0])].T[:2]
        parts = overlaps(*disjoint(*blanked.T[:2])[1:], starts, stops)
        if n := np.sum(np.bincount(parts.ranges, parts.stops - parts.starts, len(own)) < stops - starts):
            left.append(f"{n:,} in the {_what(source)}")
    if left:
        logging.getLogger("fastloader").warning(
            "Exclude leaves copies of its documents, which will still be learned: %s. To exclude them too, pass "
            "everywhere=True. If the run is already past from_row, do that in another Exclude, from a later row.",
            ", ".join(left[:5]) + ", ..." * (len(left) > 5),
        )


class _Probe(Wrapper):
    """Notes which rows a sampler is asked for."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__(sampler)
        self.asked: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    def fill(self, row_numbers: Ints, out: Arrays) -> None:
        self.asked.update(row_numbers.tolist())
        super().fill(row_numbers, out)


def _check_reaches(sampler: Sampler) -> None:
    """A user's `fill` that gets its rows in some other way would bypass the copy, and blank nothing."""
    name, probes = type(sampler).__name__, [_Probe(child.sampler) for child in sampler.__children__(0, False)]
    if sampler.__traits__().wraps:
        sampler.__rebuild__(probes).rows([1])
        if probes[0].asked != {1}:
            raise BadTypeError(
                f"Exclude cannot reach through {name}, whose fill() does not pass its row numbers on to "
                "super().fill() or self.sampler. Make it do that, or put Exclude inside it."
            )
    elif "fill" in vars(sampler):
        raise BadTypeError(
            f"Exclude cannot reach through the fill() that was assigned to this {name}, which would not see the "
            "exclusions. Override fill() in a subclass, or put fl.Map around the sampler."
        )


def _excluding(sampler: Sampler, ranges: Mapping[str | None, Ints]) -> Sampler:
    def change(name: str | None, source: Sampler) -> Sampler:
        if name not in ranges or not isinstance(source, PieceSampler):
            return source
        earlier = [source.exclusions.ranges] if source.exclusions else []
        return source.with_exclusions(Exclusions(np.concatenate([*earlier, ranges[name]]), source.contents.n_tokens))

    result, originals = rebuilt(sampler, change), {id(node.sampler) for node in walk(sampler, enter=is_lasting)}
    for node in walk(result, enter=is_lasting):
        if id(node.sampler) not in originals and not is_built_in(node.sampler):
            _check_reaches(node.sampler)
    return result


def _digest_of_tokens(ranges: Ints) -> str:
    """A digest of the tokens that ranges cover. Shards may cut the same tokens into other ranges."""
    edges, counts = np.unique(np.concatenate(disjoint(*ranges.T[:2])[1:]), return_counts=True)
    return digest_of(edges[counts == 1])


@fixed("description", fields=same_shapes)
class Exclude(Wrapper):
    """From row `from_row` of `sampler` on, the tokens of some documents are `pad_id`, and are not learned.

    Segments, positions and all other tokens stay where they were, so nothing repeats. It can be added when a run
    resumes, if `from_row` has not been reached. To exclude more later, wrap it in another.

    Args:
        documents: ids, or a bool for each document. Around a `Mix`, `{source: ids}`.
        everywhere: also exclude every copy of them: the same positions of a file or array, in any view or source.
            Otherwise it warns if it leaves one.
    """

    def __init__(self, sampler: Sampler, documents: Any, *, from_row: int = 0, everywhere: bool = False) -> None:
        self.from_row, everywhere = check_int("from_row", from_row, 0), check_flag("everywhere", everywhere)
        sources, given = sources_of(check_sampler("sampler", sampler), self.from_row), _by_source(documents)
        if None in given and sources[0].source is not None:
            raise BadTypeError(
                f"Around a Mix, documents must be {{source: ids}}, as in {{{sources[0].source!r}: [7]}}."
            )
        found = {name: _ranges(named(sources, name, "documents"), ids) for name, ids in given.items()}
        ranges = {name: own for name, own in found.items() if len(own)}
        blanked = _with_copies(sampler, sources, ranges) if ranges and everywhere else ranges
        super().__init__(_excluding(sampler, blanked))
        if ranges and not everywhere:
            _warn_of_copies(sampler, sources, ranges)
        # The copies stay out of the description, so that a state accepts a later source that holds more.
        digest = hashlib.sha256()
        for name in sorted(ranges, key=str):
            digest.update(repr(name).encode() + ranges[name][:, :2].tobytes())
        count, where = sum(map(len, ranges.values())), "everywhere " * everywhere + f"from row {self.from_row}"
        self.description = f"{count} documents ({digest.hexdigest()[:16]}) {where}" if count else ""
        # For each source, its rows before `from_row` and what is blanked in it. Moving one source can change that.
        self.__blanked = {
            name: (n_rows, _digest_of_tokens(blanked.get(name, np.empty((0, 3), np.int64))))
            for name, _, n_rows in (sources if ranges and everywhere else ())
        }

    def __traits__(self) -> Traits:
        return Traits(wraps=True, settings_to_come={"excluded": self.description}, data=self.__copies)

    def __copies(self, n_rows: int) -> dict[str, Any]:
        """The evidence of each source that has given a row from `from_row` to `n_rows`. For 0, of every source."""
        found, own = {}, digest_of([self.description])
        for name, _, given in sources_of(self.sampler, n_rows) if self.__blanked else ():
            before, digest = self.__blanked[name]
            if given > before or not n_rows:
                found[f"{'corpus' if name is None else f'sources.{name}'}.copies_{own}"] = Digest(own, digest, _MOVED)
        return found

    def identity(self, n_rows: int) -> dict[str, Any]:
        inner = super().identity(n_rows)
        if n_rows <= self.from_row or not self.description:
            return inner
        earlier = str(inner["excluded"]).split("; ") if "excluded" in inner else []
        return {**inner, "excluded": "; ".join(sorted([*earlier, self.description]))}

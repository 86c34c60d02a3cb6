"""What the manual says that corpora, samplers and loaders give, in plain NumPy. It does not import the package.

`tests/project/test_combinations.py` builds one of these models beside each real object. A piece is `(start, n_pairs)`,
and the pair at position `p` is tokens `p` and `p + 1`.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

import reference
from by_length import steps_by_length
from reference import key_of

EOS, BOS, FIRST_ID = 1, 2, 16  # padding and separators have ids below FIRST_ID
FILLS = {"of_input": -3, "of_target": -4, "_document": -1, "label": -5}
STEP_SEED = 0x6D6978

# They are slow, and small examples often ask the same.
permute, block_order = map(functools.lru_cache(1 << 14), (reference.permute, reference.block_order))

# Corpora and views


@dataclass
class Text:
    """A corpus. `leading` says that separators start its documents. `marks` and `labels` are columns."""

    tokens: np.ndarray
    offsets: list | None = None
    mask: np.ndarray | None = None
    leading: bool = False
    marks: np.ndarray | None = None
    labels: list | None = None

    def __len__(self):
        return len(self.tokens)

    @functools.cached_property
    def documents(self):
        return list(itertools.pairwise(self.offsets or [0, len(self)]))

    @functools.cached_property
    def document_at(self):
        return np.repeat(np.arange(len(self.documents)), [stop - start for start, stop in self.documents])

    @functools.cached_property
    def learned(self):
        return np.ones(len(self), bool) if self.mask is None else self.mask

    def pairs_of(self, document):
        start, stop = self.documents[document]
        return range(start, min(stop, len(self) - 1) if self.leading else stop - 1)

    def spans(self, start, stop):
        """`(document, start, stop)` for each document that has some of these tokens."""
        found = []
        for document in np.unique(self.document_at[start:stop]).tolist():
            first, last = self.documents[document]
            found.append((document, max(start, first) - first, min(stop, last) - first))
        return found

    def gather(self, ranges, ids):
        """Each range becomes a document. It is part of document `ids[i]`."""
        where = [position for start, stop in ranges for position in range(start, stop)]
        offsets = self.offsets and [0, *itertools.accumulate(stop - start for start, stop in ranges)]
        mask, marks = (None if array is None else array[where] for array in (self.mask, self.marks))
        return Text(
            self.tokens[where], offsets, mask, self.leading, marks, self.labels and [self.labels[i] for i in ids]
        )

    def select(self, ids):
        return self.gather([self.documents[i] for i in ids], ids)

    def split(self, fraction):
        cut = math.floor(Fraction(str(fraction)) * len(self))
        if len(self.documents) == 1:
            return self.gather([(0, cut)], [0]), self.gather([(cut, len(self))], [0])
        n_first = sum(stop <= cut for _, stop in self.documents)
        return self.select(range(n_first)), self.select(range(n_first, len(self.documents)))


def concatenate(texts):
    lengths = [stop - start for text in texts for start, stop in text.documents]
    return Text(
        np.concatenate([text.tokens for text in texts]),
        [0, *itertools.accumulate(lengths)] if all(text.offsets for text in texts) else None,
        np.concatenate([text.learned for text in texts]) if any(text.mask is not None for text in texts) else None,
        all(text.leading for text in texts),
        None if texts[0].marks is None else np.concatenate([text.marks for text in texts]),
        [label for text in texts for label in text.labels] if all(text.labels for text in texts) else None,
    )


# Token samplers


@dataclass
class Row:
    fields: dict
    spans: list  # of (source, document, start, stop)
    length: int  # the slots that are not padding; of a preference pair, on its longer side
    cost: int  # for balance
    turn: int | None  # under BlockShuffle
    columns: dict  # what Columns would add


@dataclass
class Rows:
    """A sampler. `row(number, excluded)` gives a `Row`, in which the `(source, document)` of `excluded` are blanked."""

    row: Callable
    per_epoch: int | None
    sources: dict  # the token sampler of each source, or None for a PerEpoch
    text: Text | None = None  # of a token sampler
    promised: list | None = None  # the positions of the pairs that a token sampler teaches once in each epoch
    taught: Callable | None = None  # counts the tokens of an epoch, for by="tokens"
    lanes: int | None = None
    has_segments: bool = False
    has_blocks: bool = False
    is_mixed: bool = False
    can_be_compact: bool = True
    keeps_slots: bool = True
    has_labels: bool = False
    side: str | None = None  # where rows have their padding, if a loader may shorten them
    ignored: dict = field(default_factory=dict)  # what zero rows hold, where that is not 0

    @functools.cached_property
    def shapes(self):
        return {name: np.shape(value) for name, value in self.row(0, ()).fields.items()}


def _lay_out(
    text, pieces, seq_len, blanked, *, pad_id=0, shift=True, max_segments=None, learns_joins=True, align=1, left=False
):
    """Every field that a row of these pieces could have, and the length of each segment."""
    ids = {name: np.full(seq_len, pad_id, np.int32) for name in ("inputs", "targets", "tokens")}
    row = {**ids, "loss_mask": np.zeros(seq_len, bool), "reset": np.zeros(seq_len, bool), "length": np.int32(0)}
    row |= {"segment_ids": np.zeros(seq_len, np.int32), "positions": np.zeros(seq_len, np.int32)}
    row |= {name: np.full(seq_len, fill, np.int32) for name, fill in FILLS.items()}
    sizes = [n_pairs + (not shift) for _, n_pairs in pieces]
    ends = [seq_len - sum(sizes) if left else 0]
    for segment, ((start, n_pairs), size) in enumerate(zip(pieces, sizes, strict=True), 1):
        own = slice(start, start + n_pairs + 1)
        documents = text.document_at[own]
        blank = np.array([document in blanked for document in documents.tolist()])
        tokens = np.where(blank, pad_id, text.tokens[own].astype(np.int32))
        learned = text.learned[own][1:] & ~blank[1:] & ~blank[:-1] & (learns_joins | (documents[1:] == documents[:-1]))
        slots = slice(ends[-1], ends[-1] + size)
        ends.append(ends[-1] + math.ceil(size / align) * align)
        if shift:
            row["inputs"][slots], row["targets"][slots], row["loss_mask"][slots] = tokens[:-1], tokens[1:], learned
        else:
            row["tokens"][slots], row["loss_mask"][slots] = tokens, [False, *learned]
        if text.marks is not None:
            marks = [np.where(blank, FILLS[name], text.marks[own]) for name in ("of_input", "of_target")]
            row["of_input"][slots], row["of_target"][slots] = marks[0][:size], marks[1][-size:]
            numbers = np.where(blank, -1, documents)
            if not shift and n_pairs and not blank[-1]:  # the last token is only a target
                numbers[-1] = numbers[-2]
            row["_document"][slots] = numbers[:size]
        row["segment_ids"][slots], row["positions"][slots] = segment, range(size)
        row["length"] += 0 if blank[0] else size
    row["cu_seqlens"] = np.array(ends + ends[-1:] * ((max_segments or 0) - len(pieces)), np.int32)
    return row, sizes


def _token_rows(text, seq_len, per_epoch, locate, names, *, promised=None, extra=None, sides=False, **layout):
    """`locate(epoch, index)` gives a row's pieces, its spans and its turn. `extra` may then change its fields."""
    locate = functools.cache(locate)

    def row(number, excluded):
        pieces, spans, turn = locate(*divmod(number, per_epoch))
        blanked = {document ^ side for _, document in excluded for side in range(1 + sides)}
        if sides:
            both = [_lay_out(text, [piece], seq_len, blanked, **layout)[0] for piece in pieces]
            fields, sizes = (
                {name: np.stack([side[name] for side in both]) for name in both[0]},
                [max(n for _, n in pieces)],
            )
        else:
            fields, sizes = _lay_out(text, pieces, seq_len, blanked, **layout)
        if extra:
            extra(fields, pieces)
        cost = sum(size**2 for size in sizes)
        if sides or "length" in names:  # one document for each side. An empty one has nothing to exclude.
            numbers = [-1 if i in blanked and range(*text.documents[i]) else i for i, _, _ in spans]
            fields["_document"] = np.array(numbers if sides else numbers[0], np.int32)
        fields["label"] = np.array([*(text.labels or [0] * len(text.documents)), FILLS["label"]], np.int32)[
            fields["_document"]
        ]
        own, columns = ({name: fields[name] for name in chosen} for chosen in (names, FILLS))
        return Row(own, [(None, *span) for span in spans], sum(sizes), cost, turn, columns)

    def taught():
        return sum(int(np.sum(row(i, ()).fields.get("loss_mask", seq_len))) for i in range(per_epoch))

    promised = promised and [position for position in promised if text.learned[position + 1]]
    rows = Rows(
        row, per_epoch, {}, text, promised, taught, has_segments="segment_ids" in names, has_labels=bool(text.labels)
    )
    rows.sources[None] = rows
    return rows


SHIFTED, SEGMENTS = ("inputs", "targets"), ("segment_ids", "positions", "loss_mask")


def _block_order(n_rows, seq_len, blocks, seed):
    """For each epoch, the turn of each row and its number in corpus order."""
    size = max(1, blocks.block_tokens // seq_len)
    return size, lambda epoch: block_order(n_rows, size, blocks.width, key_of(seed, epoch))


def _windows(text, seq_len, per_epoch, start_of, segments, masked, **options):
    def locate(epoch, index):
        turn, start = start_of(epoch, index)
        stop = min(start + seq_len, len(text) - 1)
        cuts = sorted({start, stop, *(cut for cut in (text.offsets if segments else ()) if start < cut < stop)})
        return [(a, b - a) for a, b in itertools.pairwise(cuts)], text.spans(start, stop + 1), turn

    names = SHIFTED + (SEGMENTS if segments else ("loss_mask",) * (masked or text.mask is not None))
    return _token_rows(text, seq_len, per_epoch, locate, names, learns_joins=text.leading or not segments, **options)


def windows(text, seq_len, *, seed, shuffle=True, pad=False, pad_id=0, segments=False):
    """Like the other token samplers, it returns None for what the manual says is refused."""
    n = -(-(len(text) - 1) // seq_len) if pad else (len(text) - 1) // seq_len
    if n == 0 or (segments and not text.offsets):
        return None
    order = None if isinstance(shuffle, bool) else _block_order(n, seq_len, shuffle, seed)[1]

    def start_of(epoch, index):
        turn, window = order(epoch)[index] if order else (None, permute(index, n, key_of(seed, epoch)))
        return turn, (window if shuffle else index) * seq_len

    promised = range(min(n * seq_len, len(text) - 1))  # without pad, the tail is left out
    if segments and not text.leading:
        promised = [p for p in promised if text.document_at[p] == text.document_at[p + 1]]
    rows = _windows(text, seq_len, n, start_of, segments, pad, promised=promised, pad_id=pad_id)
    return replace(rows, has_blocks=order is not None)


def random_windows(text, seq_len, *, seed, within_documents=False, segments=False):
    starts = range(len(text) - seq_len)
    if within_documents:
        starts = [start for start in starts if text.document_at[start] == text.document_at[start + seq_len]]
    if not starts or ((segments or within_documents) and not text.offsets):
        return None

    def start_of(epoch, index):
        return None, starts[reference.draw(len(starts), index, key_of(seed, epoch))]

    return _windows(text, seq_len, -(-(len(text) - 1) // seq_len), start_of, segments, False)


def _first_spans(text, pieces):
    return [text.spans(start, start + n_pairs + 1)[0] for start, n_pairs in pieces]


def packed(text, seq_len, plan, *, seed, overflow=None, max_segments=None, pad_id=0, shift=True, align=1, shuffle=True):
    """Which pieces share a row is taken from `plan()`, the real sampler, once each of its epochs has been checked."""
    overflow, most = overflow or ("split" if text.mask is None else "error"), seq_len - (not shift)
    documents = [text.pairs_of(i) for i in range(len(text.documents))]
    if not text.offsets or most == 0 or seq_len % align or (overflow == "error" and max(map(len, documents)) > most):
        return None
    lengths = {}
    for pairs in documents:
        if len(pairs) > most and overflow != "split":
            pairs = pairs[: most if overflow == "truncate" else 0]
        for piece in (pairs[at : at + most] for at in range(0, len(pairs), most)):
            if text.learned[piece.start + 1 : piece.stop + 1].any():
                lengths[piece.start] = len(piece)
    if not lengths:
        return None
    sampler = plan()
    n = sampler.rows_per_epoch

    @functools.cache
    def starts_in(epoch):
        found = [[text.offsets[s.document] + s.start for s in sampler.spans(epoch * n + i)] for i in range(n)]
        assert sorted(itertools.chain(*found)) == sorted(lengths)
        assert all(0 < len(starts) <= (max_segments or seq_len) for starts in found)
        return found

    def locate(epoch, index):
        pieces = [(start, lengths[start]) for start in starts_in(epoch if shuffle else 0)[index]]
        assert pieces == sorted(pieces, key=lambda piece: -piece[1])
        return pieces, _first_spans(text, pieces), None

    names = (SHIFTED if shift else ("tokens",)) + SEGMENTS + ("cu_seqlens",) * bool(max_segments)
    promised = [start + i for start, n_pairs in lengths.items() for i in range(n_pairs)]
    layout = {"pad_id": pad_id, "shift": shift, "max_segments": max_segments, "align": align}
    return _token_rows(text, seq_len, n, locate, names, promised=promised, **layout)


def packed_by_block(text, seq_len, *, seed, shuffle, pad_id=0):
    n = -(-(len(text) - 1) // seq_len)
    if n == 0 or not text.offsets or text.mask is not None:
        return None
    size, order = _block_order(n, seq_len, shuffle, seed)
    documents = [text.pairs_of(i) for i in range(len(text.documents))]

    def locate(epoch, index):
        turn, number = order(epoch)[index]
        block, within = divmod(number, size)
        inputs = [[p for p in pairs if p // (size * seq_len) == block] for pairs in documents]
        row = reference.pack_block(inputs, seq_len, min(size, n - block * size))[within]
        pieces = [(piece[0], len(piece)) for piece in row]
        return pieces, _first_spans(text, pieces), turn

    promised = list(itertools.chain(*documents))
    rows = _token_rows(text, seq_len, n, locate, SHIFTED + SEGMENTS, promised=promised, pad_id=pad_id)
    return replace(rows, has_blocks=True)


def streams(text, seq_len, lanes, *, seed, stream_len, shuffle, pad_id, reset_at_documents):
    if len(text) <= stream_len or (reset_at_documents and not text.offsets):
        return None
    firsts, n_rows = range(0, len(text) - 1, stream_len + 1), -(-stream_len // seq_len)

    def locate(epoch, index):
        step, lane = divmod(index, lanes)
        if (place := step // n_rows * lanes + lane) >= len(firsts):
            return [], [], None
        first = firsts[permute(place, len(firsts), key_of(seed, epoch)) if shuffle else place]
        start = first + step % n_rows * seq_len
        stop = min(start + seq_len, first + stream_len, len(text) - 1)
        return ([(start, stop - start)], text.spans(start, stop + 1), None) if start < stop else ([], [], None)

    def add_resets(fields, pieces):
        for start, n_pairs in pieces:
            for p in range(start, start + n_pairs):
                fields["reset"][p - start] = p in firsts or (reset_at_documents and p in text.offsets)

    n, names = -(-len(firsts) // lanes) * lanes * n_rows, (*SHIFTED, "loss_mask", "reset")
    promised = [p for p in range(len(text) - 1) if (p + 1) % (stream_len + 1)]  # not those that join two streams
    rows = _token_rows(text, seq_len, n, locate, names, promised=promised, extra=add_resets, pad_id=pad_id)
    return replace(rows, lanes=lanes)


def _example(examples, epoch, index, seed, shuffle):
    return examples[permute(index, len(examples), key_of(seed, epoch)) if shuffle else index]


def padded(text, seq_len, *, seed, shuffle, shift, side, overflow, pad_id):
    slots = [text.pairs_of(i) if shift else range(*document) for i, document in enumerate(text.documents)]
    if not text.offsets or (overflow == "error" and max(map(len, slots)) > seq_len):
        return None
    part = slice(-seq_len, None) if overflow == "truncate_start" else slice(seq_len)
    kept = [(i, own[part]) for i, own in enumerate(slots) if len(own) <= seq_len or overflow != "drop"]
    if not kept:
        return None

    def locate(epoch, index):
        document, own = _example(kept, epoch, index, seed, shuffle)
        pieces = [(own.start, len(own) - (not shift))] if own else []
        return pieces, _first_spans(text, pieces) or [(document, 0, 0)], None

    names = (*(SHIFTED if shift else ("tokens",)), *SEGMENTS, "length")
    promised = [p for _, own in kept for p in own[: None if shift else -1]]
    layout = {"pad_id": pad_id, "shift": shift, "left": side == "left"}
    return replace(_token_rows(text, seq_len, len(kept), locate, names, promised=promised, **layout), side=side)


def preferences(text, seq_len, *, seed, overflow, pad_id, shuffle):
    sides = [text.pairs_of(i) for i in range(len(text.documents))]
    if not text.offsets or len(sides) % 2 or (overflow == "error" and max(map(len, sides)) > seq_len):
        return None

    def is_kept(pairs):
        return (len(pairs) <= seq_len or overflow == "truncate") and any(text.learned[p + 1] for p in pairs[:seq_len])

    kept = [(a[:seq_len], b[:seq_len]) for a, b in zip(sides[::2], sides[1::2], strict=True) if is_kept(a) & is_kept(b)]
    if not kept:
        return None

    def locate(epoch, index):
        pieces = [(side.start, len(side)) for side in _example(kept, epoch, index, seed, shuffle)]
        return pieces, _first_spans(text, pieces), None

    names, promised = (*SHIFTED, "loss_mask"), [p for both in kept for side in both for p in side]
    rows = _token_rows(text, seq_len, len(kept), locate, names, promised=promised, sides=True, pad_id=pad_id)
    return replace(rows, side="right")


def spliced(text, seq_len):
    def locate(epoch, index):
        half = seq_len // 2
        pieces = [(index * half, 1 + index % half), (len(text) - 1 - (index + 1) * half, half)]
        return pieces, [span for start, n in pieces for span in text.spans(start, start + n + 1)], None

    return _token_rows(text, seq_len, (len(text) - 1) // seq_len, locate, SHIFTED + SEGMENTS)


# Wrappers


def changed(inner, change, **facts):
    """`change(row, number)` gives the new fields of a row."""

    def row(number, excluded):
        before = inner.row(number, excluded)
        return replace(before, fields=change(before, number))

    return replace(inner, row=row, **{"can_be_compact": False, "keeps_slots": False, "side": None, **facts})


def marked(inner, pattern):
    def mark(row, _):
        inputs = row.fields["inputs"].tolist()
        segments = row.fields.get("segment_ids", np.arange(len(inputs)) < row.length).tolist()
        return {**row.fields, "event_mask": np.array(reference.matches(inputs, pattern, segments))}

    return changed(inner, mark, keeps_slots=inner.keeps_slots, side=inner.side)


def with_columns(inner, names):
    def add(row, _):
        return row.fields | {name: row.columns[name] for name in names}

    ignored = inner.ignored | {name: FILLS[name] for name in names}
    return changed(inner, add, can_be_compact=inner.can_be_compact, keeps_slots=True, ignored=ignored, side=inner.side)


def excluding(inner, documents, from_row):
    own = [(source, document) for source, ids in documents.items() for document in ids]

    def row(number, excluded):
        return inner.row(number, [*excluded, *own * (number >= from_row)])

    return replace(inner, row=row, side=inner.side if inner.side and from_row % inner.per_epoch == 0 else None)


def per_epoch(epochs):
    def row(number, excluded):
        return epochs[number // epochs[0].per_epoch % len(epochs)].row(number, excluded)

    return replace(epochs[0], row=row, sources={None: None}, side=None)


def laid_out(inner, trainer):
    def rename(row, _):
        ours = row.fields
        ids, positions, mask = (ours[name] for name in SEGMENTS)
        if trainer == "maxtext":
            theirs = {name: ours[name] for name in SHIFTED} | {f"{name}_position": positions for name in SHIFTED}
            theirs |= {"inputs_segmentation": ids, "targets_segmentation": np.where(mask, ids, 0)}
        elif trainer == "tunix":
            theirs = {"input_tokens": ours["tokens"], "input_mask": mask, "positions": positions, "segment_ids": ids}
        else:
            labels = np.where(mask, ours["tokens"], -100)
            theirs = {"input_ids": ours["tokens"], "position_ids": positions, "labels": labels}
            theirs |= {"attention_mask": ids > 0} if "length" in ours else {}
        left_out = *SHIFTED, *SEGMENTS, "tokens", "source", "cu_seqlens", "length"
        return theirs | {name: value for name, value in ours.items() if name not in left_out}

    ignored = {"labels": -100} if trainer == "huggingface" else {}
    return changed(
        inner,
        rename,
        can_be_compact=inner.can_be_compact,
        keeps_slots=inner.keeps_slots,
        ignored=inner.ignored | ignored,
        side=inner.side,
    )


def prompt_and_answers(row, _=None):
    """Tunix's fields for a preference pair, or None if it has two prompts or a gap in an answer."""
    inputs, targets, mask = (row.fields[name] for name in (*SHIFTED, "loss_mask"))
    learned = [np.flatnonzero(side) for side in mask]
    prompts = [inputs[side, : learned[side][0] + 1].tolist() for side in (0, 1)]
    if prompts[0] != prompts[1] or any(np.any(np.diff(places) > 1) for places in learned):
        return None
    fields = {}
    for name, ids in ("prompt", prompts[0]), ("chosen", targets[0, learned[0]]), ("rejected", targets[1, learned[1]]):
        padding = (mask.shape[1] - len(ids), 0)[:: 1 if name == "prompt" else -1]
        fields[f"{name}_ids"] = np.pad(np.array(ids, np.int32), padding)
        fields[f"{name}_mask"] = np.pad(np.ones(len(ids), bool), padding)
    return fields


def _turns(phases):
    """Yields the source of each row of a mixture."""
    deficits, firsts = dict.fromkeys(itertools.chain(*phases.values()), 0), sorted(phases)
    for first, stop in zip(firsts, [*firsts[1:], None], strict=True):
        weights, turns = phases[first], []
        for n in range(stop - first) if stop else itertools.count():
            names = sorted(name for name in weights if weights[name])
            while len(names) > 1:
                sides = names[: len(names) // 2], names
                (left, both), owed = ([sum(of[name] for name in side) for side in sides] for of in (weights, deficits))
                share = max(1, 2**63 * left // both)
                offset = min(max(2**62 + owed[0] - owed[1] * left // both, 0), 2**63 - 1)
                before, after = ((count * share + offset) >> 63 for count in (n, n + 1))
                names, n = (sides[0], before) if after > before else (names[len(sides[0]) :], n - before)
            turns.append(names[0])
            yield names[0]
        for name, weight in weights.items():
            deficits[name] += 2**63 * len(turns) * weight // sum(weights.values()) - 2**63 * turns.count(name)


def mixed(sources, phases, by):
    worth = {name: Fraction(rows.per_epoch, rows.taught()) if by == "tokens" else 1 for name, rows in sources.items()}
    turns = _turns({row: {n: Fraction(str(w)) * worth[n] for n, w in own.items()} for row, own in phases.items()})
    dealt, has_mask = [], any("loss_mask" in rows.shapes for rows in sources.values())

    def path(name, inner):
        return name if inner is None else f"{name}/{inner}"

    def row(number, excluded):
        dealt.extend(itertools.islice(turns, max(0, number + 1 - len(dealt))))
        name = dealt[number]
        own = [(inner, i) for inner in sources[name].sources for source, i in excluded if source == path(name, inner)]
        found = sources[name].row(dealt[:number].count(name), own)
        fields = {**found.fields, "source": np.int32(list(sources).index(name))}
        if has_mask and "loss_mask" not in fields:
            fields["loss_mask"] = np.ones(fields["targets"].shape, bool)
        return replace(found, fields=fields, spans=[(path(name, inner), *rest) for inner, *rest in found.spans])

    return Rows(
        row,
        None,
        {path(name, inner): leaf for name, rows in sources.items() for inner, leaf in rows.sources.items()},
        has_segments=all(rows.has_segments for rows in sources.values()),
        has_blocks=any(rows.has_blocks for rows in sources.values()),
        can_be_compact=all(rows.can_be_compact for rows in sources.values()),
        keeps_slots=all(rows.keeps_slots for rows in sources.values()),
        has_labels=all(rows.has_labels for rows in sources.values()),
        is_mixed=True,
    )


# The loader


def at_step(ramp, step):
    return ramp[max(first for first in ramp if first <= step)] if isinstance(ramp, dict) else ramp


class Run:
    """The steps of a loader with these options, on all ranks together."""

    def __init__(self, rows, options):
        self.rows, self.options = rows, options
        self.row = functools.cache(lambda number: rows.row(number, ()))
        steps = self._by_length() if "lengths" in options else self._in_order()
        found = list(itertools.islice(steps, options["stop_step"]))
        self.lengths, self.taken = [length for length, _ in found], [numbers for _, numbers in found]
        self.steps = range(options.get("start_step", 0), len(self.taken))

    def _in_order(self):
        options, per_epoch = self.options, self.rows.per_epoch
        numbers = range(options["epochs"] * per_epoch) if options.get("epochs") and per_epoch else itertools.count()
        numbers = (n for n in numbers if not any(start <= n < stop for start, stop in options.get("skip_rows", ())))
        for step in itertools.count():
            size = at_step(options["batch_size"], step)
            own = list(itertools.islice(numbers, size))
            if len(own) < (size if options.get("drop_remainder") else 1):
                return
            yield None, own + [-1] * (size - len(own))

    def _by_length(self):
        option, n = self.options.get, self.rows.per_epoch
        if isinstance(option("batch_size"), dict) or option("skip_rows"):
            return
        for first in range(0, option("epochs", option("stop_step")) * n, n):
            slots = [self.row(number).length for number in range(first, first + n)]
            yield from steps_by_length(slots, option("lengths"), option("batch_size"), option("drop_remainder"), first)

    def is_refused(self):
        rows, option = self.rows, self.options.get
        shares = [option("world_size", 1) * at_step(option("microbatches", 1), i) for i in range(len(self.taken))]
        return bool(
            not self.taken
            or any(len(own) % n for own, n in zip(self.taken, shares, strict=True))
            or (option("epochs") and rows.per_epoch is None)
            or (rows.lanes and (option("batch_size") != rows.lanes or option("skip_rows")))
            or (option("balance") and not rows.has_segments)
            or (option("compact") and not rows.can_be_compact)
        )

    def row_numbers(self, step, world_size):
        numbers, size = self.taken[step], len(self.taken[step])
        real = [n for n in numbers if n >= 0]
        if turns := {n: self.row(n).turn for n in real if self.row(n).turn is not None}:
            numbers = reference.sorted_step(real, turns) + numbers[len(real) :]
        elif self.rows.is_mixed:
            numbers = [numbers[permute(place, size, key_of(STEP_SEED, step))] for place in range(size)]
        if not self.options.get("balance"):
            return numbers
        n_groups, balanced = world_size if self.rows.has_blocks else 1, []  # blocks keep their rows on their rank
        for group in np.reshape(numbers, (n_groups, -1)).tolist():
            costs = [self.row(n).cost if n >= 0 else 0 for n in group]
            places = reference.balanced(
                costs, world_size // n_groups, at_step(self.options.get("microbatches", 1), step)
            )
            balanced += [group[place] for place in places]
        return balanced

    def batch(self, numbers, length):
        zero = {name: np.full_like(value, self.rows.ignored.get(name, 0)) for name, value in self.row(0).fields.items()}
        batch = {name: np.array([(self.row(n).fields if n >= 0 else zero)[name] for n in numbers]) for name in zero}
        for name in batch if length else ():
            if batch[name].ndim == max(array.ndim for array in batch.values()):  # it has a sequence axis
                is_left = self.rows.side == "left" or name.startswith("prompt")
                batch[name] = batch[name][..., -length:] if is_left else batch[name][..., :length]
        if length or (self.options.get("epochs") and not self.options.get("drop_remainder")):
            batch["valid"] = np.array(numbers) >= 0
        return batch

    def explain(self, numbers):
        return [self.row(n).spans if n >= 0 else [] for n in numbers]

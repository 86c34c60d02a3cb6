"""Draws combinations of features, and compares their batches with those of `tests/support/model.py`.

To add a feature, add one function to a table below. It draws its settings from `case`, and returns the real object
with its model. Where the manual says that a combination is refused, it calls `case.refuses`, and another is drawn.
Each entry then has a test of its own, all of whose examples use it, and takes part in the tests of the other entries.

A failure prints the calls that made its example. `FASTLOADER_TEST_EXAMPLES=100` runs that many for each entry.
"""

import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

import fastloader as fl
import model
from helpers import Remote, epoch, through_json
from model import BOS, EOS, FIRST_ID
from reference import key_of
from spliced import Spliced
from token_files import megatron

EXAMPLES = int(os.environ.get("FASTLOADER_TEST_EXAMPLES", 3))
TABLES = DOCUMENTS, STORES, VIEWS, SAMPLERS, WRAPPERS, OPTIONS = [], [], [], [], [], []


class Entry(NamedTuple):
    """`weight` is its share of a table's draws or, for an option, its chance. Samplers of one `family` can be mixed."""

    draw: Callable
    weight: float
    family: str | None


class Both(NamedTuple):
    real: Any
    model: Any


def entry(table, weight=1, family=None):
    def add(function):
        table.append(Entry(function, weight, family))
        return function

    return add


class Redraw(Exception):
    """What was being drawn cannot be used."""


class Case:
    """One example. It favours the entry `focus` until it has used it."""

    def __init__(self, random, focus, new_folder, new_remote):
        self.random, self.focus, self.new_folder, self.new_remote = random, focus, new_folder, new_remote
        self.seq_len = self.max_segments = None  # the same for all samplers of an example, so that they can be mixed
        self.has_columns = False  # attached to every stored corpus
        self.used, self.calls, self.made, self.token_samplers, self.n_ids = [], [], [], [], 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def between(self, low, high):
        return self.random.randint(low, high)

    def wants(self, candidate):
        return candidate is self.focus and candidate not in self.used and self.chance(0.8)

    def attempt(self, draw):
        """Calls `draw` until it gives something, and forgets what the other calls made."""
        logs = self.used, self.calls, self.made, self.token_samplers
        lengths = [len(log) for log in logs]
        for _ in range(1000):
            try:
                return draw()
            except Redraw:
                for log, length in zip(logs, lengths, strict=True):
                    del log[length:]
        raise AssertionError(f"No usable example was found for {self.focus.draw.__name__}.")

    def use(self, entries, *args):
        """Draws one of some entries."""
        wanted = [candidate for candidate in entries if self.wants(candidate)]
        [chosen] = wanted or self.random.choices(entries, [candidate.weight for candidate in entries])
        self.used.append(chosen)
        return chosen.draw(self, *args)

    def call(self, function, *args, **options):
        """Calls the package, and notes the call."""
        self.calls.append((function, args, options))
        self.made.append(None)
        self.made[-1] = function(*args, **options)
        return self.made[-1]

    def refuses(self, function, *args, **options):
        with pytest.raises(fl.FastloaderError):
            self.call(function, *args, **options)
        raise Redraw

    def new_ids(self, n):
        """Ids that no other corpus of the example has, so that each token but a separator tells its position."""
        self.n_ids += n
        ids = FIRST_ID + np.arange(self.n_ids - n, self.n_ids) % 60_000
        return ids.astype(np.uint16) if self.chance() else (ids + 100_000).astype(np.int32)

    def script(self):
        names = {id(made): f"x{i}" for i, made in enumerate(self.made) if made is not None}

        def show(value):
            if isinstance(value, dict):
                return "{" + ", ".join(f"{key!r}: {show(item)}" for key, item in value.items()) + "}"
            if isinstance(value, list):
                return "[" + ", ".join(map(show, value)) + "]"
            if isinstance(value, np.ndarray):
                return f"np.array({value.tolist()}, '{value.dtype}')"
            return names.get(id(value)) or repr(value)

        for i, (function, args, options) in enumerate(self.calls):
            arguments = [*map(show, args), *(f"{name}={show(value)}" for name, value in options.items())]
            yield f"x{i} = {function.__qualname__}({', '.join(arguments)})"


# How documents are known. An entry gets their lengths, and gives a `Text` and the arguments that describe it.


def text_of(case, lengths):
    return model.Text(case.new_ids(sum(lengths)), [0, *itertools.accumulate(lengths)])


@entry(DOCUMENTS, 3)
def offsets(case, lengths):
    for _ in range(case.pick(0, 2)):
        lengths.insert(case.between(0, len(lengths)), 0)
    text = text_of(case, lengths)
    return text, {"doc_offsets": text.offsets}


@entry(DOCUMENTS, 2)
def eos_id(case, lengths):
    text = text_of(case, lengths)
    text.tokens[[stop - 1 for _, stop in text.documents[: case.pick(None, -1)]]] = EOS  # the last may lack it
    return text, {"eos_id": EOS}


@entry(DOCUMENTS, 2)
def bos_id(case, lengths):
    text = text_of(case, lengths)
    text.tokens[[start for start, _ in text.documents[case.pick(0, 1) :]]], text.leading = BOS, True
    return text, {"bos_id": BOS}


@entry(DOCUMENTS)
def doc_len(case, lengths):
    return text_of(case, lengths[:1] * len(lengths)), {"doc_len": lengths[0]}


@entry(DOCUMENTS, 0.5)
def no_documents(case, lengths):
    return model.Text(case.new_ids(sum(lengths))), {}


# Where tokens are stored. An entry gets those two, and gives the corpus.


@entry(STORES, 4)
def arrays(case, text, described):
    return case.call(fl.Corpus.from_arrays, text.tokens, loss_mask=text.mask, **described)


def open_shards(folder, place, tokens, loss_mask, cuts, doc_offsets=None, **options):
    """Writes shards, and opens them at `place`. uint16 is in datatrove's format, and int32 in Megatron's or bare."""
    for i, (start, stop) in enumerate(itertools.pairwise(cuts)):
        own = tokens[start:stop]
        ends = [end - start for end in (doc_offsets or [0])[1:] if start < end <= stop or end == start == 0]
        if tokens.dtype == np.uint16:
            own.tofile(folder / f"{i}.ds")
            if loss_mask is not None:
                loss_mask[start:stop].tofile(folder / f"{i}.ds.loss")
            if ends:
                np.array(ends, np.uint64).tofile(folder / f"{i}.ds.index")
        elif ends:
            megatron(folder / str(i), np.split(own, ends[:-1]), range(len(ends) + 1), np.int32, code=4)
        else:
            own.tofile(folder / f"{i}.bin")
    return fl.open_corpus(place, dtype=tokens.dtype, check_tokens=False, **options)


def in_shards(case, text, described, folder, place=None, **options):
    if text.mask is not None and text.tokens.dtype != np.uint16:  # no format has both a mask and int32
        raise Redraw
    allowed = text.offsets if described.keys() & {"doc_offsets", "doc_len"} else range(len(text))
    cuts = sorted({0, len(text), *case.random.choices(allowed, k=case.between(0, 3))})
    return case.call(open_shards, folder, place or folder, text.tokens, text.mask, cuts, **described, **options)


@entry(STORES)
def mapped(case, text, described):
    return in_shards(case, text, described, case.new_folder(), read="mmap")


@entry(STORES)
def pread(case, text, described):
    return in_shards(case, text, described, case.new_folder(), read="pread")


@entry(STORES, 0.05)
def bucket(case, text, described):
    remote = case.new_remote()
    return in_shards(case, text, described, remote.folder, remote.url, storage_options=remote.options)


# Views. An entry gets a function that draws a corpus, which may be a view too.


@entry(VIEWS)
def split(case, draw):
    (corpus, text), fraction, side = draw(), case.pick(0.3, 0.5, 0.75), case.pick(0, 1)
    if not len(text.split(fraction)[0]):
        case.refuses(fl.Corpus.split, corpus, fraction)
    return Both(case.call(side_of, corpus, fraction, side), text.split(fraction)[side])


def side_of(corpus, fraction, side):
    return corpus.split(fraction)[side]


@entry(VIEWS)
def select(case, draw):
    corpus, text = draw()
    n = len(text.documents)
    flags, repeating = [case.chance(0.7) for _ in range(n)], case.random.choices(range(n), k=case.between(1, 8))
    chosen = case.pick(flags, repeating, range(case.between(0, n // 2), n, case.pick(1, 1, 2)))
    view = text.select(np.flatnonzero(flags) if chosen is flags else chosen)
    if not text.offsets or not len(view):
        case.refuses(fl.Corpus.select, corpus, chosen)
    return Both(case.call(fl.Corpus.select, corpus, chosen), view)


@entry(VIEWS)
def concatenate(case, draw):
    parts = [draw(), draw()]
    corpora, texts = map(list, zip(*parts, *parts[: case.pick(0, 0, 1)], strict=True))
    if all(text.offsets for text in texts) and len({text.leading for text in texts}) > 1:
        case.refuses(fl.concatenate, corpora)
    return Both(case.call(fl.concatenate, corpora), model.concatenate(texts))


@entry(VIEWS, 0.5)
def nested_views(case, draw):
    return case.use(VIEWS[:3], lambda: case.use(VIEWS[:3], draw))


def draw_stored(case):
    n = case.seq_len
    sizes = case.pick([1, 2, 3, n], [2, n, n + 1], [1, 2, 3, n, n + 1, n + 2, 2 * n + 1, 3 * n + 2])
    text, described = case.use(DOCUMENTS, case.random.choices(sizes, k=case.pick(1, 2, 4, 5, 6, 8, 12)))
    if case.chance(0.35):
        share = case.pick(0.3, 0.8)
        text.mask = np.array([case.chance(share) for _ in text.tokens])
    corpus = case.use(STORES, text, described)
    return Both(attached(case, corpus, text) if case.has_columns else corpus, text)


def attached(case, corpus, text):
    """Each entry tells its position. Some columns are in files."""
    text.marks = 1000 * case.n_ids + np.arange(len(text), dtype=np.int32)
    columns = {"of_input": (text.marks, "input"), "of_target": (text.marks, "target")}
    if text.offsets:
        text.labels = [1000 * case.n_ids + i for i in range(len(text.documents))]
        columns["label"] = np.array(text.labels, np.int32), "document"
    for name, (values, per) in columns.items():
        if case.chance(0.1):
            np.save(path := case.new_folder() / "column.npy", values)
            values = path
        corpus = case.call(attach, corpus, {name: values}, per=per, fill=model.FILLS[name])
    return corpus


def attach(corpus, columns, **options):
    return corpus.attach(columns, **options)


def draw_corpus(case):
    stored = functools.partial(draw_stored, case)
    return case.use(VIEWS, stored) if any(map(case.wants, VIEWS)) or case.chance(0.4) else stored()


# Token samplers. An entry gets a corpus.


def token_sampler(case, kind, modelled, corpus, *args, **options):
    """For a sampler whose model takes the same arguments, and is None if they are refused."""
    args, options["seed"] = (case.seq_len, *args), case.pick(0, 1, 2**63 + 5)
    if kind is not fl.RandomWindows:
        options["pad_id"] = case.pick(0, 0, 3, -1)
    build = functools.cache(lambda: case.call(kind, corpus.real, *args, **options))
    rows = modelled(corpus.model, *args, *[build] * (modelled is model.packed), **options)
    if rows is None:
        case.refuses(kind, corpus.real, *args, **options)
    return Both(build(), rows)


def some_blocks(case):
    return fl.BlockShuffle(block_tokens=case.between(1, 4 * case.seq_len), width=case.pick(1, 2, 3, 8))


def some_overflow(case):
    return case.pick(None, "split", "split", "truncate", "drop", "error")


@entry(SAMPLERS, family="plain")
def windows(case, corpus):
    return token_sampler(case, fl.Windows, model.windows, corpus, shuffle=case.chance(0.7), pad=case.chance())


@entry(SAMPLERS, family="segments")
def windows_with_segments(case, corpus):
    shuffle = case.pick(True, False, some_blocks(case))
    return token_sampler(case, fl.Windows, model.windows, corpus, shuffle=shuffle, pad=case.chance(), segments=True)


@entry(SAMPLERS, family="plain")
def windows_by_block(case, corpus):
    return token_sampler(case, fl.Windows, model.windows, corpus, shuffle=some_blocks(case), pad=case.chance())


@entry(SAMPLERS, family="plain")
def random_windows(case, corpus, segments=False):
    options = {"within_documents": case.chance(), "segments": segments}
    return token_sampler(case, fl.RandomWindows, model.random_windows, corpus, **options)


@entry(SAMPLERS, family="segments")
def random_windows_with_segments(case, corpus):
    return random_windows(case, corpus, segments=True)


@entry(SAMPLERS, 2, family="segments")
def packed(case, corpus, **options):
    divisors = [n for n in range(1, case.seq_len + 1) if case.seq_len % n == 0]
    options |= {"align": case.pick(*divisors, 2) if case.chance(0.4) else 1, "shuffle": case.chance(0.8)}
    return token_sampler(case, fl.Packed, model.packed, corpus, overflow=some_overflow(case), **options)


@entry(SAMPLERS, family="capped")
def packed_with_max_segments(case, corpus):
    return packed(case, corpus, max_segments=case.max_segments)


@entry(SAMPLERS, family="unshifted")
def packed_unshifted(case, corpus):
    return packed(case, corpus, shift=False, max_segments=case.max_segments if case.max_segments == 2 else None)


@entry(SAMPLERS, family="segments")
def packed_by_block(case, corpus):
    return token_sampler(case, fl.Packed, model.packed_by_block, corpus, shuffle=some_blocks(case))


@entry(SAMPLERS, family="lanes")
def streams(case, corpus):
    options = {"stream_len": case.between(1, 3 * case.seq_len), "reset_at_documents": case.chance()}
    return token_sampler(
        case, fl.Streams, model.streams, corpus, case.pick(1, 3, 4, 6), shuffle=case.chance(), **options
    )


@entry(SAMPLERS, family="pairs")
def preferences(case, corpus):
    overflow = case.pick("error", "drop", "truncate", "truncate")
    return token_sampler(case, fl.Preferences, model.preferences, corpus, overflow=overflow, shuffle=case.chance(0.7))


@entry(SAMPLERS, family="padded")
def padded(case, corpus, shift=True):
    options = {"side": case.pick("left", "right"), "overflow": case.pick("error", "drop", "truncate", "truncate_start")}
    return token_sampler(case, fl.Padded, model.padded, corpus, shuffle=case.chance(0.7), shift=shift, **options)


@entry(SAMPLERS, family="padded, unshifted")
def padded_unshifted(case, corpus):
    return padded(case, corpus, shift=False)


@entry(SAMPLERS, family="segments")
def spliced(case, corpus):
    if not 2 <= case.seq_len < len(corpus.model):
        raise Redraw
    return Both(case.call(Spliced, corpus.real, case.seq_len), model.spliced(corpus.model, case.seq_len))


# Wrappers. An entry gets a function that draws a sampler, which may be wrapped too, and may be of a given family.


class Numbered(fl.Wrapper):
    def __init__(self, sampler):
        super().__init__(sampler)
        self.fields["number"] = fl.Field((), np.int32)

    def fill(self, row_numbers, out):
        super().fill(row_numbers, out)
        out["number"][:] = row_numbers


@entry(WRAPPERS, 0.5)
def plain_wrapper(case, draw):
    sampler, rows = draw()
    return Both(case.call(fl.Wrapper, sampler), rows)


@entry(WRAPPERS, 0.5)
def own_wrapper(case, draw):
    sampler, rows = draw()
    numbered = model.changed(rows, lambda row, number: {**row.fields, "number": np.int32(number)})
    return Both(case.call(Numbered, sampler), numbered)


def nudge(rows, keys):
    """Changes ids by the row's key, and leaves padding alone. It takes one row or several."""
    name = "inputs" if "inputs" in rows else "tokens"
    ids = rows[name].T
    return {**rows, name: np.where(ids >= FIRST_ID, ids + (keys % 7).astype(np.int32), ids).T}


@entry(WRAPPERS)
def mapping(case, draw):
    (sampler, rows), seed = draw(), case.between(0, 3)
    nudged = model.changed(rows, lambda row, number: nudge(row.fields, np.uint64(key_of(seed, number))))
    return Both(case.call(fl.Map, sampler, nudge, name="nudge", seed=seed), nudged)


@entry(WRAPPERS)
def mark_pattern(case, draw):
    sampler, rows = draw()
    if len(rows.shapes.get("inputs", ())) != 1 or "event_mask" in rows.shapes:
        case.refuses(fl.MarkPattern, sampler, [0])
    start = case.between(0, case.seq_len - 1)  # it may run into another segment, or into padding
    pattern = np.maximum(rows.row(case.between(0, 3), ()).fields["inputs"][start : start + case.pick(1, 2)], 0).tolist()
    return Both(case.call(fl.MarkPattern, sampler, pattern), model.marked(rows, pattern))


@entry(WRAPPERS, 2)
def exclude(case, draw, everywhere=False):
    (sampler, rows), from_row = draw(), case.pick(0, case.between(1, 12))
    documents, is_refused = {}, False
    for source in case.random.sample(list(rows.sources), case.between(1, len(rows.sources))):
        leaf = rows.sources[source]
        is_refused |= leaf is None or not leaf.text.offsets or "loss_mask" not in leaf.shapes
        documents[source] = case.random.choices(range(len(leaf.text.documents) if leaf else 1), k=case.between(1, 3))
    if is_refused:
        case.refuses(fl.Exclude, sampler, documents.get(None, documents), from_row=from_row)
    real = case.call(fl.Exclude, sampler, documents.get(None, documents), from_row=from_row, everywhere=everywhere)
    if everywhere:
        documents = {source: copies_of(rows.sources[source], ids) for source, ids in documents.items()}
    return Both(real, model.excluding(rows, documents, from_row))


def copies_of(leaf, ids):
    """Each source has ids of its own, so the copies of a document are those of its source that have its tokens."""
    texts = [leaf.text.tokens[start:stop].tolist() for start, stop in leaf.text.documents]
    named = [texts[i ^ side] for i in ids for side in range(len(leaf.shapes["loss_mask"]))]  # pairs have two axes
    if any(text and max(text) < FIRST_ID for text in named):  # a lone separator does not tell where it is from
        raise Redraw
    return [i for i, text in enumerate(texts) if text and text in named] + ids


@entry(WRAPPERS)
def exclude_everywhere(case, draw):
    return exclude(case, draw, everywhere=True)


@entry(WRAPPERS, 3)
def columns(case, draw):
    if not case.has_columns:
        raise Redraw
    sampler, rows = draw()
    names = case.random.sample([name for name in model.FILLS if rows.has_labels or name != "label"], case.pick(2, 3))
    if not rows.keeps_slots or rows.shapes.keys() & names:
        case.refuses(fl.Columns, sampler, names)
    return Both(case.call(fl.Columns, sampler, names), model.with_columns(rows, names))


def in_turn(samplers):
    return fl.PerEpoch(lambda number: samplers[number % len(samplers)])


@entry(WRAPPERS)
def per_epoch(case, draw):
    """Makes the same draws twice, which gives two samplers that differ only in their ids."""
    state, n_used = case.random.getstate(), len(case.used)
    first = draw()
    if first.model.per_epoch is None:
        case.refuses(in_turn, [first.real])
    case.random.setstate(state)
    del case.used[n_used:]
    second = draw()
    return Both(case.call(in_turn, [first.real, second.real]), model.per_epoch([first.model, second.model]))


@entry(WRAPPERS, 1.5)
def mix(case, draw, firsts=(0,), by="rows", nested=False):
    family, names = case.pick(*(sampler.family for sampler in SAMPLERS)), case.random.sample("abc", case.pick(2, 2, 3))
    draw = functools.partial(draw, family=draw.keywords.get("family") or family)
    drawn = {name: mix(case, draw) if nested and name == names[0] else draw() for name in names}
    samplers, sources = ({name: both[i] for name, both in drawn.items()} for i in (0, 1))
    phases = {first: {name: case.pick(0, 0.1, 0.25, 1, 3) for name in names[1:]} | {names[0]: 1} for first in firsts}
    weights = phases if len(phases) > 1 else phases[0]
    kinds = {frozenset(rows.shapes.keys() - {"loss_mask", "source"}) for rows in sources.values()}
    if len(kinds) > 1 or any(rows.lanes for rows in sources.values()):
        case.refuses(fl.Mix, samplers, weights, by=by)
    if by == "tokens" and not all(rows.taught and rows.taught() for rows in sources.values()):
        raise Redraw
    return Both(case.call(fl.Mix, samplers, weights, by=by), model.mixed(sources, phases, by))


@entry(WRAPPERS, 0.7)
def mix_in_phases(case, draw):
    return mix(case, draw, firsts=(0, case.between(1, 6), case.between(7, 20)))


@entry(WRAPPERS, 0.3)
def mix_by_tokens(case, draw):
    return mix(case, draw, by="tokens")


@entry(WRAPPERS, 0.3)
def nested_mix(case, draw):
    return mix(case, draw, firsts=case.pick((0,), (0, 5)), nested=True)


@entry(WRAPPERS, 1.5, family="outermost")
def layout(case, draw):
    trainer = case.pick("maxtext", "tunix", "huggingface")
    sampler, rows = draw(family=case.pick("segments", "capped", "unshifted", "padded", "padded, unshifted", "plain"))
    if not rows.has_segments or ("inputs" in rows.shapes) != (trainer == "maxtext"):
        case.refuses(fl.Layout, sampler, trainer)
    return Both(case.call(fl.Layout, sampler, trainer), model.laid_out(rows, trainer))


@entry(WRAPPERS, 0.3, family="outermost")
def layout_of_preferences(case, draw):
    sampler, rows = draw(family="pairs", depth=0)
    if not all(model.prompt_and_answers(rows.row(number, ())) for number in range(rows.per_epoch)):
        case.refuses(lambda: epoch(fl.Layout(sampler, "tunix")))
    return Both(case.call(fl.Layout, sampler, "tunix"), model.changed(rows, model.prompt_and_answers, side="right"))


@entry(WRAPPERS, 3, family="outermost")
def outermost_columns(case, draw):
    return columns(case, functools.partial(draw, outermost=True))


def draw_sampler(case, *, depth, family=None, outermost=False):
    """A token sampler inside at most `depth` wrappers."""
    wrappers = [wrapper for wrapper in WRAPPERS if outermost or wrapper.family != "outermost"]
    if depth and (any(map(case.wants, wrappers)) or case.chance(0.75 if outermost else 0.45)):
        return case.use(wrappers, functools.partial(draw_sampler, case, depth=depth - 1, family=family))
    if family == "unshifted" and case.seq_len == 1:  # no corpus would do
        raise Redraw
    samplers = [sampler for sampler in SAMPLERS if family in (None, sampler.family)]
    case.token_samplers.append(case.attempt(lambda: case.use(samplers, draw_corpus(case))))
    return case.token_samplers[-1]


# Options of the loader. An entry gets the model of the sampler and the options so far, and gives more.


def times(options, rows, factor):
    """Keeps the batch divisible. That of Streams is fixed, so it may be refused."""
    return {"batch_size": rows.lanes or options["batch_size"] * factor}


@entry(OPTIONS, 0.6)
def ranks(case, rows, options):
    return {"world_size": (n := case.pick(2, 2, 3, 4)), **times(options, rows, n)}


@entry(OPTIONS, 0.3)
def microbatches(case, rows, options):
    m = case.pick(1, 2, 2, 3)
    return {"microbatches": case.pick(m, {0: m, 1: 1}), **times(options, rows, m)}


@entry(OPTIONS, 0.25)
def batch_ramp(case, rows, options):
    sizes = case.random.sample([options["batch_size"], 2 * options["batch_size"]], 2)
    return {"batch_size": {0: sizes[0], case.between(1, 2): sizes[1]}}


@entry(OPTIONS, 0.25)
def skip_rows(case, rows, options):
    edges = sorted(case.random.sample(range(20), case.pick(2, 4)))
    return {"skip_rows": list(zip(edges[::2], edges[1::2], strict=True))}


@entry(OPTIONS, 0.25)
def start_step(case, rows, options):
    return {"start_step": (step := case.between(1, 6)), "stop_step": options["stop_step"] + step}


@entry(OPTIONS, 0.25)
def epochs(case, rows, options):
    return {"epochs": case.pick(1, 2), "stop_step": options.get("start_step", 0) + 8}


@entry(OPTIONS, 0.1)
def drop_remainder(case, rows, options):
    return {**epochs(case, rows, options), "drop_remainder": True}


@entry(OPTIONS, 0.4)
def balance(case, rows, options):
    return {"balance": True}


@entry(OPTIONS, 0.02)  # each example with it compiles fl.expand
def compact(case, rows, options):
    return {"compact": True}


@entry(OPTIONS, 0.3)
def threads(case, rows, options):
    return {"prefetch": case.pick(None, 1, 3), "workers": case.pick(None, 1, 3)}


@entry(OPTIONS, 0.5)
def lengths(case, rows, options):
    shorter = [n for n in range(1, case.seq_len) if case.seq_len % n == 0 and case.chance(0.7)]
    return {"lengths": [*shorter, case.seq_len]} if rows.side else {}


def draw_options(case, sampler, rows):
    options = {"batch_size": rows.lanes or case.pick(1, 2, 3), "stop_step": 3, "output": "numpy", "prefetch": 0}
    for option in OPTIONS:
        if case.wants(option) or case.chance(option.weight):
            case.used.append(option)
            options |= option.draw(case, rows, options)
    if (run := model.Run(rows, options)).is_refused():
        case.refuses(fl.Loader, sampler, **{"world_size": 1, **options}, rank=0)
    if not run.steps:
        raise Redraw
    return run


def draw_example(case):
    """A sampler, and the model of a run over it. The example uses the entry that is the case's focus."""

    def draw():
        case.seq_len, case.max_segments = case.pick(1, 2, 3, 4, 5, 8, 8, 9, 16), case.pick(1, 2, 3)
        case.has_columns = case.focus.draw in (columns, outermost_columns) or case.chance()
        family = case.pick("padded", "padded, unshifted", "pairs") if case.focus.draw is lengths else None
        sampler, rows = draw_sampler(case, depth=3, family=family, outermost=True)
        if family and not rows.side:
            raise Redraw
        run = case.attempt(lambda: draw_options(case, sampler, rows))
        if case.focus not in case.used:
            raise Redraw
        return sampler, run

    return case.attempt(draw)


# The checks


def check_epoch(sampler, rows, number):
    """An epoch teaches each promised pair once, and no other. `find` agrees with the model's spans."""
    assert sampler.rows_per_epoch == rows.per_epoch
    if rows.promised is not None:
        batch, tokens = epoch(sampler, number), rows.text.tokens.tolist()
        inputs = batch["inputs"] if "inputs" in batch else np.roll(batch["tokens"], 1, -1)
        targets = batch.get("targets", batch.get("tokens"))
        learned = batch.get("loss_mask", np.ones(targets.shape, bool))
        taught = Counter(zip(inputs[learned].tolist(), targets[learned].tolist(), strict=True))
        assert taught == Counter((tokens[p], tokens[p + 1]) for p in rows.promised)
    document = number % len(rows.text.documents)
    numbers = range(number * rows.per_epoch, (number + 1) * rows.per_epoch)
    holding = [n for n in numbers if any(span[1] == document for span in rows.row(n, ()).spans)]
    assert sampler.find(document, epoch=number) == holding


def by_place(batch, size, m):
    """Checks the leading axes of a rank's batch, and gives it one row for each place."""

    def flatten(array):
        leading = (size,) if m is None else (m, size // m)
        assert array.shape[: len(leading)] == leading
        return array if m is None else array.swapaxes(0, 1).reshape(size, *array.shape[2:])

    return jax.tree.map(flatten, batch)


def check_run(case, sampler, run):
    """Every rank gives its share of the model's batches. So does one process alone, resuming from a rank's state."""
    world_size, ramp = run.options.get("world_size", 1), run.options.get("microbatches")
    batches, expected = defaultdict(list), defaultdict(list)  # by the length of their rows
    state, middle = None, case.pick(*run.steps)
    for rank, n_ranks, resumes in [*((rank, world_size, False) for rank in range(world_size)), (0, 1, True)]:
        loader = case.call(fl.Loader, sampler, **run.options | {"rank": rank, "world_size": n_ranks})
        assert len(loader) == len(run.steps)
        with iter(loader) as iterator:
            if resumes:
                iterator.set_state(state)
            for step in range(middle, run.steps.stop) if resumes else run.steps:
                numbers = run.row_numbers(step, n_ranks)
                size = len(numbers) // n_ranks
                if rank == n_ranks - 1 and step == middle:
                    assert loader.row_numbers(step).tolist() == numbers
                    assert loader.explain(step) == run.explain(numbers)
                    state = through_json(iterator.get_state())
                batches[run.lengths[step]].append(by_place(next(iterator), size, model.at_step(ramp, step)))
                expected[run.lengths[step]] += numbers[rank * size : (rank + 1) * size]
            assert next(iterator, None) is None
    for length, own in batches.items():
        actual = fl.expand(jax.tree.map(lambda *arrays: np.concatenate(arrays), *own))  # at once, to compile once
        wanted = run.batch(expected[length], length)
        assert actual.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_array_equal(actual[name], wanted[name], name, strict=True)


@pytest.mark.parametrize("focus", list(itertools.chain(*TABLES)), ids=lambda focus: focus.draw.__name__)
def test_combinations_match_the_model(focus, tmp_path, server):
    numbers, checked = itertools.count(), []

    def new_folder():
        (folder := tmp_path / str(next(numbers))).mkdir()
        return folder

    @settings(max_examples=EXAMPLES, phases=[Phase.generate])  # a seed cannot be shrunk
    @given(st.randoms(use_true_random=True))
    def check(random):
        random.seed(f"{focus.draw.__name__} {random.random()}")  # Hypothesis gives each test the same seeds
        case = Case(random, focus, new_folder, lambda: Remote(server))
        try:
            sampler, run = draw_example(case)
            for both in case.token_samplers:
                check_epoch(*both, case.between(0, 5))
            check_run(case, sampler, run)
        except BaseException:
            note("\n".join(case.script()))
            raise
        checked.append(case.used)

    check()
    assert len(checked) >= EXAMPLES and all(focus in used for used in checked)

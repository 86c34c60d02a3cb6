"""`annotate`: runs a model over a corpus, and stores what it returns by position in the corpus.

The corpus is cut into runs of whole documents, and each run is packed on its own and becomes one shard. The cuts and
the rows depend only on the corpus and `seq_len`, so not on the batch size, the ranks or an interruption.
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import SCAN_TOKENS, Ints, as_int32
from fastloader.corpus import Contents, Corpus, contents_of
from fastloader.corpus.annotation_writer import AnnotationWriter
from fastloader.corpus.attaching import as_array
from fastloader.corpus.columns import Kind
from fastloader.errors import INT32_MAX, BadTypeError, BadValueError, check_choice, check_int
from fastloader.io.paths import PathLike
from fastloader.loader.output.placement import Placement
from fastloader.samplers.base import Arrays
from fastloader.samplers.fields import allocate, token_fields
from fastloader.samplers.packed.planning import cuts
from fastloader.samplers.packed.sampler import Packed

# A run has about this many tokens, or rows if that is more, so that its last, partial batch wastes little.
RUN_TOKENS, RUN_ROWS = 1 << 21, 256

_SUMS = {
    "b": (np.int64, np.int32),
    "i": (np.int64, np.int32),
    "u": (np.uint64, np.uint32),
    "c": (complex, np.complex64),
}


def _check_lengths(contents: Contents, offsets: Ints, seq_len: int) -> None:
    """Refuses a long document now, and not after hours of work on the others."""
    for first in range(0, len(offsets) - 1, SCAN_TOKENS):
        stop = min(first + SCAN_TOKENS, len(offsets) - 1)
        full, remainders = cuts(offsets, first, stop, seq_len, "split", contents.separator_starts_document)
        if (pairs := full * seq_len + remainders).max() > seq_len:
            raise BadValueError(
                f"Document {first + pairs.argmax()} of {contents.name} has {pairs.max()} pairs, but a row holds "
                f"seq_len={seq_len}. Raise seq_len, or pass overflow='split' to annotate it in pieces."
            )


def _shards(offsets: Ints, n_tokens: int) -> list[tuple[int, int]]:
    """Cuts a corpus into runs of about `n_tokens`, of nearly equal size. Returns their numbers of entries."""
    total = int(offsets[-1])
    n_runs = -(-total // n_tokens)
    firsts = np.unique(np.searchsorted(offsets, [total * i // n_runs for i in range(n_runs)]))
    firsts = np.append(firsts[offsets[firsts] < total], len(offsets) - 1)
    return list(zip(np.diff(firsts).tolist(), np.diff(offsets[firsts]).tolist(), strict=True))


def _batches(
    contents: Contents, offsets: Ints, seq_len: int, batch_size: int, per: str
) -> Iterator[tuple[Arrays, Ints]]:
    """Yields the batches of the run of documents that have these offsets, each with the place of every slot's input.

    Places count from the run's start. Padding has the place after the run's end.
    """
    start, stop, leading = int(offsets[0]), int(offsets[-1]), contents.separator_starts_document
    end = min(stop + leading, contents.n_tokens)  # the next run's separator is the target of this run's last pair
    padding = stop - start
    tokens, mask = np.zeros(padding + 2, np.int32), np.zeros(padding + 2, bool)
    tokens[: end - start] = as_int32(contents.name, contents.tokens(start, end))
    mask[: end - start] = contents.loss_mask(start, end)
    if leading and end == stop and per == "input":  # in a view, a separator may follow the corpus's last token too
        tokens[padding], mask[padding], end = (
            tokens[0] if contents.bos_id is None else contents.bos_id,
            mask[0],
            end + 1,
        )
    own = np.append(offsets, end) - start
    # What is packed are the places. They have no mask, for which Packed would leave out pieces.
    rows, n_rows = None, 0
    if any(map(np.any, cuts(own, 0, len(own) - 1, seq_len, "split", leading))):
        places = Corpus.from_arrays(np.arange(end - start, dtype=np.int32), own, bos_id=0 if leading else None)
        n_rows = (rows := Packed(places, seq_len, pad_id=padding)).rows_per_epoch
    for first in range(0, max(1, n_rows), batch_size):  # even a run with no pair has to learn the columns' shapes
        batch, n = (
            allocate(token_fields(seq_len, segments=True, masked=True), batch_size),
            min(batch_size, n_rows - first),
        )
        if rows is not None:
            rows.fill(np.arange(first, first + n), {name: array[:n] for name, array in batch.items()})
        for name, array in batch.items():
            array[n:] = padding if name == "inputs" else 0
        at = batch["inputs"].astype(np.int64)
        batch["inputs"] = tokens.take(at) * (at != padding)
        batch["targets"], batch["loss_mask"] = tokens[1:].take(at), mask[1:].take(at)
        yield batch, at


def _placer(sharding: Any, seq_len: int, batch_size: int) -> Callable[[Arrays], Any]:
    if sharding is None and jax.process_count() > 1:
        sharding = jax.local_devices()[0] if jax.sharding.get_mesh().empty else jax.sharding.PartitionSpec()
    placement = Placement(sharding, fields := token_fields(seq_len, segments=True, masked=True))
    shape = placement.global_shape(len(placement.slots(batch_size)))
    if not (used := placement.spec(allocate(fields, 0), shape)["inputs"].sharding).is_fully_addressable:
        raise BadValueError(
            f"The sharding {used} has devices of other processes, but each rank annotates on its own. Pass a sharding "
            "whose mesh is made from jax.local_devices()."
        )
    return lambda batch: placement.place([batch], shape)[0]


def _checked(results: Any, contents: Contents, batch_size: int, seq_len: int) -> Arrays:
    """Brings what the function returned to the host."""
    if not isinstance(results, Mapping) or not results or not all(isinstance(name, str) for name in results):
        found = f"the keys {list(results)}" if isinstance(results, Mapping) else f"a {type(results).__name__}"
        raise BadTypeError(f"function must return a dict with an array for each column's name, but returned {found}.")
    arrays = {}
    for name, value in sorted(results.items()):
        if name[:1] in ("", "_") or name in (contents.records.columns or ()):
            raise BadValueError(
                f"The result {name!r} could not be attached: a column's name must not be empty, start with '_', or be "
                f"one that {contents.name} keeps. Rename it."
            )
        array = as_array(f"The result {name!r}", value)
        if array.dtype.kind in "mM" or not (array.dtype == bool or jax.numpy.issubdtype(array.dtype, np.number)):
            raise BadTypeError(f"The result {name!r} has the dtype {array.dtype}. Return an array of numbers.")
        if array.shape[:2] != (batch_size, seq_len) or not array.size:
            raise BadValueError(
                f"The result {name!r} has the shape {list(array.shape)}, but must be [{batch_size}, {seq_len}, ...], "
                "with an entry for each slot. For one value a document, return each slot's part of it, and pass "
                "per='document'."
            )
        arrays[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
    return arrays


class _TokenColumn:
    """Collects one result over a run, with an entry for each token. All runs use one array, for `capacity` tokens."""

    def __init__(self, name: str, per: str, like: NDArray[Any], capacity: int) -> None:
        self.kind = Kind(per, like.dtype, like.shape[2:], annotated=True)
        # A target's entry lies one place after its input's. One more entry takes the results for padding.
        self._entries = np.empty((capacity + 2, *self.kind.shape), like.dtype)

    def begin(self, offsets: Ints) -> None:
        self._entries[: offsets[-1] - offsets[0] + 1].view(np.uint8).fill(0)

    def add(self, result: NDArray[Any], at: Ints, positions: NDArray[Any]) -> None:
        whole = np.dtype((np.void, self._entries[0].nbytes))  # so that NumPy copies an entry at a time
        self._entries[1:].reshape(-1).view(whole).put(at, np.ascontiguousarray(result).reshape(-1).view(whole))

    def entries(self, n_tokens: int) -> NDArray[Any]:
        return self._entries[int(self.kind.per == "input") :][:n_tokens]


class _DocumentColumn:
    """Collects one result over a run, summed for each document."""

    def __init__(self, name: str, per: str, like: NDArray[Any], capacity: int) -> None:
        default = "i" if jax.numpy.issubdtype(like.dtype, np.integer) else "f"  # NumPy has no kind for int4 or bfloat16
        wide, narrow = _SUMS.get(like.dtype.kind) or _SUMS.get(default, (np.float64, np.float32))
        self.kind, self._name, self._wide = Kind(per, np.dtype(narrow), like.shape[2:]), name, wide

    def begin(self, offsets: Ints) -> None:
        self._offsets = offsets - offsets[0]
        # One more sum takes the results for padding.
        self._sums: NDArray[Any] = np.zeros((len(offsets), *self.kind.shape), self._wide)

    def add(self, result: NDArray[Any], at: Ints, positions: NDArray[Any]) -> None:
        at = at.reshape(-1)
        is_padding = at == self._offsets[-1]
        firsts = np.flatnonzero(np.where(is_padding, np.diff(is_padding, prepend=False), positions.reshape(-1) == 0))
        with np.errstate(all="ignore"):  # a model may return anything for padding
            sums = np.add.reduceat(result.reshape(len(at), *self.kind.shape).astype(self._sums.dtype), firsts)
            np.add.at(self._sums, np.searchsorted(self._offsets, at[firsts], "right") - 1, sums)

    def entries(self, n_tokens: int) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            narrow = (sums := self._sums[:-1]).astype(self.kind.dtype)
        if (lost := narrow != sums if narrow.dtype.kind in "iu" else np.isfinite(sums) & ~np.isfinite(narrow)).any():
            raise BadValueError(
                f"The result {self._name!r} adds up to {sums[lost][0]} over a document, which does not fit "
                f"{narrow.dtype}. Return {'floats' if narrow.dtype.kind in 'iu' else 'smaller values'}."
            )
        return narrow


def annotate(
    corpus: Corpus,
    function: Callable[[dict[str, Any]], Mapping[str, Any]],
    out: PathLike,
    *,
    name: str,
    seq_len: int,
    batch_size: int,
    per: str = "input",
    overflow: str | None = None,
    sharding: Any = None,
    rank: int = 0,
    world_size: int = 1,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Runs a model over every pair of a corpus, and stores the results for `corpus.attach(out)`.

    Run it again after an interruption: finished shards are kept.

    Args:
        function: takes a batch with the fields of `Packed`, and returns a dict of `[batch_size, seq_len, ...]` arrays.
        out: a folder, on a disk or in a bucket.
        name: names the model and its version. A rerun with another name is refused.
        per: "input" or "target" stores each slot's entry at that token. "document" sums each document's slots.
        overflow: "split" or "error", for a document longer than a row. The default is as for `Packed`.
        sharding: as for `Loader`, but with only this process's devices.
        rank, world_size: do every `world_size`th shard. The folder is complete once every rank has returned.
    """
    from tqdm import tqdm

    contents = contents_of(corpus)
    if not callable(function):
        raise BadTypeError(f"function must be a function of a batch, but is {function!r:.80}.")
    if not isinstance(name, str) or not name:
        raise BadTypeError(f"name must be a string that names the model and its version, but is {name!r:.80}.")
    seq_len, batch_size = check_int("seq_len", seq_len, 1, INT32_MAX), check_int("batch_size", batch_size)
    if check_choice("per", per, ("input", "target", "document")) == "target" and contents.separator_starts_document:
        raise BadValueError(
            f"A separator starts each document of {contents.name}, so per='target' would store a document's last "
            "result in the next document, and a view would give it to another. Pass per='input'."
        )
    default = "error" if contents.has_loss_mask else "split"
    overflow = check_choice("overflow", default if overflow is None else overflow, ("split", "error"))
    rank = check_int("rank", rank, 0, (world_size := check_int("world_size", world_size)) - 1)
    if world_size == 1 and jax.process_count() > 1:
        raise BadValueError(
            f"There are {jax.process_count()} JAX processes, and each would annotate all of the corpus. Pass "
            "rank=jax.process_index() and world_size=jax.process_count()."
        )
    place, offsets = _placer(sharding, seq_len, batch_size), contents.require_documents("annotate").offsets
    if overflow == "error":
        _check_lengths(contents, offsets, seq_len)
    settings = {"name": name, "seq_len": seq_len, "per": per, "overflow": overflow}
    shards = _shards(offsets, max(RUN_TOKENS, RUN_ROWS * seq_len))
    writer = AnnotationWriter(out, storage_options or {}, contents, settings, shards)
    shards = writer.plan.shards
    firsts, mine = [0, *itertools.accumulate(n for n, _ in shards)], range(rank, len(shards), world_size)
    runs = {i: offsets[firsts[i] : firsts[i + 1] + 1] for i in writer.unfinished(mine)}
    if not runs:
        return writer.finish()
    capacity, total = max(int(run[-1] - run[0]) for run in runs.values()), sum(shards[i][1] for i in mine)
    columns: dict[str, _TokenColumn | _DocumentColumn] = {}
    collector, forms = _DocumentColumn if per == "document" else _TokenColumn, None
    done = total - sum(shards[i][1] for i in runs)
    style = {"unit": " tokens", "unit_scale": True, "mininterval": 0.1 if sys.stderr.isatty() else 10}
    with tqdm(desc=name + f", rank {rank}" * (world_size > 1), total=total, initial=done, **style) as bar:
        for shard, run in runs.items():
            for number, (batch, at) in enumerate(_batches(contents, run, seq_len, batch_size, per)):
                positions = batch["positions"].copy()  # on a CPU, a function that is donated it may overwrite it
                results = _checked(function(place(batch)), contents, batch_size, seq_len)
                found = {key: f"{array.dtype}{list(array.shape[2:])}" for key, array in results.items()}
                if forms is None:
                    forms, columns = found, {key: collector(key, per, like, capacity) for key, like in results.items()}
                    writer.check_kinds({key: column.kind for key, column in columns.items()})
                if found != forms:
                    raise BadValueError(
                        f"function returned {forms}, and then {found}. Return the same for every batch."
                    )
                for key, column in columns.items():
                    if number == 0:
                        column.begin(run)
                    column.add(results[key], at, positions)
                bar.update(int(np.count_nonzero(at != run[-1] - run[0])))
            n_tokens = shards[shard][1]
            writer.write(shard, {key: (column.kind, column.entries(n_tokens)) for key, column in columns.items()})
            bar.update((done := done + n_tokens) - bar.n)
    writer.finish()

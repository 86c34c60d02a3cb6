"""`to_device`: places any stream of host batches, ahead of the training step."""

from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from fastloader.errors import BadValueError, check_int
from fastloader.fixed import fixed
from fastloader.iterators.cursor import Cursor, check_iterable
from fastloader.iterators.dataset import Dataset
from fastloader.iterators.stream import StreamIterator
from fastloader.loader.output.compact_batch import CompactBatch
from fastloader.loader.output.placement import Placement
from fastloader.loader.shapes import Shape
from fastloader.state.compare import Snapshot, State


class _Producer:
    """Takes and places batches on one thread. It does not refer to the iterator, which stops it when dropped."""

    def __init__(self, cursor: Cursor, placement: Placement) -> None:
        self.cursor, self._placement, self.failed = cursor, placement, False
        self._shapes: dict[int, Shape] = {}

    def _place(self, batch: Any) -> Any:
        if isinstance(batch, CompactBatch) and batch.form.n_chunks != self._placement.n_chunks() > 1:
            raise BadValueError(
                "to_device cannot split the sequence of a compact batch. Pass sharding to the Loader itself, and leave "
                "out to_device."
            )
        paths, tree = jax.tree.flatten_with_path(dict(batch) if isinstance(batch, Mapping) else batch)
        # Copied, because JAX on CPU would alias an array that the source may write to again.
        arrays = {jax.tree_util.keystr(path, simple=True, separator="/"): np.array(leaf) for path, leaf in paths}
        sizes = {array.shape[:1] for array in arrays.values()}
        if len(sizes) != 1 or () in sizes or any(array.dtype.kind in "OSU" for array in arrays.values()):
            found = {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}
            raise BadValueError(f"A batch must hold numeric arrays with equally many rows, but holds {found}.")
        ((n_local,),) = sizes
        if n_local not in self._shapes:
            self._shapes[n_local] = self._placement.global_shape(n_local)
        (placed,) = self._placement.place([arrays], self._shapes[n_local])
        return jax.tree.unflatten(tree, placed.values())

    def __call__(self) -> tuple[Any, Snapshot]:
        if self.failed:  # calls that were queued behind an error must not advance the source
            raise StopIteration
        self.failed = True
        result = self._place(next(self.cursor)), self.cursor.snapshot()
        self.failed = False
        return result


@fixed("sharding")
class _OnDevice(Dataset):
    def __init__(self, batches: Any, placement: Placement, prefetch: int) -> None:
        super().__init__()
        self._batches, self._placement, self._prefetch = batches, placement, prefetch

    def __iter__(self) -> "_DeviceIterator":
        return _DeviceIterator(_Producer(Cursor(self._batches), self._placement), self._prefetch)


class _DeviceIterator(StreamIterator):
    def __init__(self, producer: _Producer, prefetch: int) -> None:
        self._producer, self._prefetch = producer, prefetch
        self._position = producer.cursor.snapshot()
        # Not a daemon thread, which could abort the process by running JAX while the interpreter exits.
        self._pool = ThreadPoolExecutor(1, "fastloader-place")
        self._queue: deque[Future[tuple[Any, Snapshot]]] = deque()
        super().__init__()

    def _advance(self) -> Any:
        if not self._prefetch:
            batch, self._position = self._producer()
            return batch
        while len(self._queue) <= self._prefetch:
            self._queue.append(self._pool.submit(self._gate.run, self._producer))
        batch, self._position = self._queue[0].result()
        self._queue.popleft()
        return batch

    def _settings(self) -> State:
        return {"stream": "to_device"}

    def _encode(self, position: Snapshot) -> State:
        return {"batches": position()}

    def _restore(self, encoded: State) -> None:
        wait([future for future in reversed(self._queue) if not future.cancel()])
        self._queue.clear()
        self._producer.cursor.restore(encoded["batches"])
        self._producer.failed, self._position = False, self._producer.cursor.snapshot()

    def _survives_fork(self) -> bool:
        return not (self._started and self._prefetch)

    def _release(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._producer.cursor.close()


def to_device(batches: Any, sharding: Any = None, *, prefetch: int = 2) -> Any:
    """A Grain dataset of `batches` as JAX arrays, whose state is that of the last batch handed out.

    `batches` is an iterable or Grain dataset of dicts, or other trees, of host arrays. With several
    processes, each gives the rows of its own devices, and gets global arrays. `sharding` is as for `Loader`, and
    always splits the first axis.
    """
    placement = Placement(sharding)
    if getattr(batches, "has_microbatches", False) and len(placement.holders()) > 1:
        raise BadValueError(
            "to_device splits the first axis, but in a Loader with microbatches the rows are on the second. Pass "
            "sharding to the Loader itself, and leave out to_device."
        )
    return _OnDevice(check_iterable("batches", batches), placement, check_int("prefetch", prefetch, 0))

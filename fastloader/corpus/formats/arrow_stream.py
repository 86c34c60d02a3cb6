"""Finds where the columns of an Arrow IPC stream lie, by reading only the header of each batch.

PyArrow gives arrays but not their positions in the file, and it would download a whole object to list its batches.
Every size and offset is checked here, so a damaged file raises `Damaged`.
"""

import struct
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask
from fastloader.corpus.spelling import Names
from fastloader.errors import BadValueError
from fastloader.io.paths import AnyFile

# The numbers of Arrow's Message.fbs and Schema.fbs.
_SCHEMA, _DICTIONARY, _RECORD_BATCH = 1, 2, 3
_NULL, _INT, _FLOAT, _BOOL, _LIST, _UNION, _FIXED_LIST, _LARGE_LIST = 1, 2, 3, 6, 12, 14, 16, 21
_VIEWS = 23, 24  # these have further buffers, which each batch counts
_BUFFERS = {_NULL: 0, 22: 0, 13: 1, _UNION: 1, _FIXED_LIST: 1, 4: 3, 5: 3, 19: 3, 20: 3, 25: 3, 26: 3}  # all others: 2
_MARK, _END = b"\xff" * 4, b"\xff" * 4 + bytes(4)
_FIRST_READ, _MAX_HEADER, _MAX_PADDING, _MAX_DEPTH = 2048, 1 << 26, 64, 64


class Damaged(Exception):
    """The text says what is wrong."""


class _Table(NamedTuple):
    """A FlatBuffers table. Fields are numbered in the order of their declaration."""

    data: bytes
    at: int

    def _unpack(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self.data) - struct.calcsize(code):
            raise Damaged("a header points outside itself")
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])

    def _position(self, field: int) -> int:
        """Returns the field's byte offset, or 0 if it is absent."""
        index, entry = self.at - self._unpack("i", self.at), 4 + 2 * field
        offset = self._unpack("H", index + entry) if entry < self._unpack("H", index) else 0
        return offset and self.at + offset

    def number(self, field: int, code: str) -> int:
        return self._unpack(code, at) if (at := self._position(field)) else 0

    def has(self, field: int) -> bool:
        return self._position(field) > 0

    def table(self, field: int) -> "_Table":
        if not (at := self._position(field)):
            raise Damaged("a header lacks a part")
        return _Table(self.data, at + self._unpack("I", at))

    def _vector(self, field: int, itemsize: int) -> range:
        if not self.has(field):
            return range(0)
        start = self.table(field).at + 4
        if (stop := start + itemsize * self._unpack("I", start - 4)) > len(self.data):
            raise Damaged("a header points outside itself")
        return range(start, stop, itemsize)

    def raw(self, field: int, itemsize: int) -> bytes:
        positions = self._vector(field, itemsize)
        return self.data[positions.start : positions.stop]

    def tables(self, field: int) -> list["_Table"]:
        return [_Table(self.data, at + self._unpack("I", at)) for at in self._vector(field, 4)]


class Lists(NamedTuple):
    """One batch of a column of lists of numbers.

    Attributes:
        offsets: where each row's values start, and then their count.
        present: for each row, false if it is null.
        start: the byte of the file at which the values start. Bools take a bit each.
    """

    offsets: Ints
    present: Mask
    dtype: np.dtype[Any]
    start: int

    def read(self, file: AnyFile) -> NDArray[Any]:
        n = int(self.offsets[-1])
        data = file.read(self.start, _n_bytes(self.dtype, n))
        return _bits(data, n) if self.dtype == bool else np.frombuffer(data, self.dtype)


def _n_bytes(dtype: np.dtype[Any], n: int) -> int:
    return -(-n // 8) if dtype.kind == "b" else n * dtype.itemsize


def _bits(data: bytes, n: int) -> Mask:
    return np.unpackbits(np.frombuffer(data, np.uint8), count=n, bitorder="little").view(bool)


def _messages(file: AnyFile) -> Iterator[tuple[int, _Table, range]]:
    """Yields each message's kind, its header, and the byte range of its body."""
    at = 0
    while (head := file.read(at, _FIRST_READ)) != _END:
        size = int.from_bytes(head[4:8], "little")
        if head[:4] != _MARK or not 0 < size <= min(_MAX_HEADER, file.size - at - 8) or size % 8:
            raise Damaged(f"no message starts at byte {at} of {file.size}")
        data = head[8 : 8 + size] if 8 + size <= len(head) else file.read(at + 8, size)
        message, start = _Table(data, int.from_bytes(data[:4], "little")), at + 8 + size
        at = start + message.number(3, "Q")
        if at > file.size or at % 8:
            raise Damaged(f"the batch at byte {start} ends at byte {at} of {file.size}")
        yield message.number(1, "B"), message.table(2), range(start, at)


def _flattened(field: _Table, found: list[tuple[int, int]], depth: int = 0) -> None:
    """Appends the type and the number of buffers of a field and all within it, as a batch lists them."""
    if depth > _MAX_DEPTH or len(found) > len(field.data):
        raise Damaged("its schema has no end")
    kind = _INT if field.has(4) else field.number(2, "B")  # a dictionary's batches hold only indices
    found.append((kind, _BUFFERS.get(kind, 2) + (kind == _UNION and field.table(3).number(0, "h") != 0)))
    for child in () if field.has(4) else field.tables(5):
        _flattened(child, found, depth + 1)


def _value_dtype(field: _Table) -> np.dtype[Any] | None:
    """Returns the dtype of a list of numbers or bools, and None for any other field."""
    children = field.tables(5)
    if field.number(2, "B") not in (_LIST, _LARGE_LIST, _FIXED_LIST) or len(children) != 1:
        return None
    if field.has(4) or children[0].has(4):
        return None
    kind, details = children[0].number(2, "B"), children[0].table(3)
    if kind == _INT and (bits := details.number(0, "i")) in (8, 16, 32, 64):
        return np.dtype(f"{'i' if details.number(1, 'B') else 'u'}{bits // 8}")
    if kind == _FLOAT and (precision := details.number(0, "H")) < 3:
        return np.dtype(f"f{2 << precision}")
    return np.dtype(bool) if kind == _BOOL else None


class Stream:
    """An Arrow file. `names` lists its columns, and `lists` those that hold lists of numbers, spelled as in `known`.

    `dtypes` has the `wanted` columns that are not of type null.
    """

    def __init__(self, file: AnyFile, wanted: Collection[str], known: Names) -> None:
        self.file, self._messages = file, _messages(file)
        kind, schema, _ = next(self._messages, (0, None, None))
        if schema is None or kind != _SCHEMA or schema.number(0, "h"):
            raise Damaged("it does not start with a little-endian schema")
        fields = schema.tables(1)
        self.names = [field.raw(0, 1).decode(errors="replace") for field in fields]
        self.lists: list[str] = []
        self.dtypes: dict[str, np.dtype[Any]] = {}
        self._nodes: list[tuple[int, int]] = []
        self._columns: dict[str, tuple[int, _Table]] = {}
        for field, name, spelled in zip(fields, self.names, known.spell(self.names), strict=True):
            if _value_dtype(field) is not None:
                self.lists.append(name := spelled)
            if name in wanted and field.number(2, "B") != _NULL:
                if (dtype := _value_dtype(field)) is None or name in self.dtypes:
                    raise BadValueError(
                        f"{file.path} does not hold {name} as one column with a list of numbers in each row. Cast, "
                        "rename or remove that column, and save the dataset again."
                    )
                self.dtypes[name], self._columns[name] = dtype, (len(self._nodes), field)
            _flattened(field, self._nodes)

    def batches(self) -> Iterator[dict[str, Lists]]:
        """The wanted columns of each batch that has rows. It can be called once."""
        for kind, header, body in self._messages:
            if kind not in (_RECORD_BATCH, _DICTIONARY):
                raise Damaged(f"the message before byte {body.start} is not a batch")
            if kind == _RECORD_BATCH:
                nodes, buffers = self._layout(header, body)
                if n_rows := header.number(0, "Q"):
                    yield {name: self._lists(name, n_rows, nodes, buffers) for name in self.dtypes}

    def _layout(self, header: _Table, body: range) -> tuple[list[list[int]], list[list[list[int]]]]:
        """For each node: its length and number of nulls, and the first byte and size of each of its buffers."""
        if header.has(3):
            raise BadValueError(f"{self.file.path} is compressed, so it cannot be read in place. Save it again.")
        nodes, buffers = (np.frombuffer(header.raw(field, 16), "<u8").reshape(-1, 2).tolist() for field in (1, 2))
        further = iter(np.frombuffer(header.raw(4, 8), "<u8").tolist())
        counts = [n + (next(further, 0) if kind in _VIEWS else 0) for kind, n in self._nodes]
        if len(nodes) != len(counts) or len(buffers) != sum(counts):
            raise Damaged(f"the batch at byte {body.start} does not match the schema")
        end = 0
        for offset, size in [*buffers, [len(body), 0]]:
            if not end <= offset < end + _MAX_PADDING or offset % 8:
                raise Damaged(f"the buffers of the batch at byte {body.start} do not follow each other")
            end = offset + size
        placed = ([body.start + offset, size] for offset, size in buffers)
        return nodes, [[next(placed) for _ in range(n)] for n in counts]

    def _lists(self, name: str, n_rows: int, nodes: list[list[int]], buffers: list[list[list[int]]]) -> Lists:
        (node, field), dtype = self._columns[name], self.dtypes[name]
        (length, n_null), (n_values, n_null_values) = nodes[node : node + 2]
        kind, (start, size) = field.number(2, "B"), buffers[node + 1][1]
        width = {_LIST: 4, _LARGE_LIST: 8, _FIXED_LIST: 0}[kind]
        damaged = Damaged(f"the sizes of {name} at byte {start} disagree")
        sizes = [-(-n_rows // 8) * bool(n_null), width * (n_rows + 1)]
        needed = [(at, n) for (at, held), n in zip(buffers[node], sizes, strict=False) if 0 < n <= held]
        if length != n_rows or len(needed) != np.count_nonzero(sizes):
            raise damaged
        if not 0 <= size - _n_bytes(dtype, n_values) < _MAX_PADDING:
            raise damaged
        data = self.file.read_each(needed)
        if width:
            offsets = np.frombuffer(data[sizes[0] :], f"<i{width}").astype(np.int64)
        elif (each := field.table(3).number(0, "I")) and each * n_rows == n_values:
            offsets = np.arange(n_rows + 1) * each
        else:
            raise damaged
        present = _bits(data[: sizes[0]], n_rows) if n_null else np.ones(n_rows, bool)
        if offsets[0] or offsets[-1] != n_values or (offsets[1:] < offsets[:-1]).any():
            raise damaged
        if n_rows - np.count_nonzero(present) != n_null:
            raise damaged
        if n_null_values > np.diff(offsets)[~present].sum():  # a null row of a fixed size holds null values
            raise BadValueError(
                f"{self.file.path} has a null within a list of {name}. Fill it, or filter out that row, and save the "
                "dataset again."
            )
        return Lists(offsets, present, dtype, start)

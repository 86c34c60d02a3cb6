"""Decides how many rows of a table to expand at once. A value that is stored once may fill any number of rows."""

from collections.abc import Callable, Iterator
from typing import Any

_MAX_ROWS, _MAX_BYTES = 128, 1 << 25
_WORTH_A_CALL = 1 << 13  # fewer bytes at once than this, and the calls cost more than the rows
_SHARING_TYPES = ("dictionary<", "_view", "run_end_encoded<")


def _rows_within(row_bytes: float) -> int:
    return max(1, min(_MAX_ROWS, int(_MAX_BYTES // max(1, row_bytes))))


def arrow_rows(batch: Any) -> int:
    """Returns how many rows of an Arrow batch to turn into Python objects at once."""
    size = batch.get_total_buffer_size()
    if size * _MAX_ROWS <= _MAX_BYTES:
        return _MAX_ROWS
    shares = any(word in str(kind) for kind in batch.schema.types for word in _SHARING_TYPES)
    return _rows_within(size if shares else size / max(1, batch.num_rows))


def _dictionaries(array: Any) -> Iterator[Any]:
    from pyarrow import types

    array = getattr(array, "storage", array)
    if types.is_dictionary(array.type):
        yield array.dictionary
    elif array.type.num_fields:
        for child in array.flatten() if types.is_struct(array.type) else [array.values]:
            yield from _dictionaries(child)


def parquet_rows(reopen: Callable[..., Any], metadata: Any, number: int, names: list[str]) -> int:
    """Returns how many rows of a row group to decode at once. `reopen` takes the keywords of `ParquetFile`.

    No text is longer than its column in the group. Where that bound is too loose, the dictionary gives a better one.
    """
    import pyarrow.compute

    group, prefixes = metadata.row_group(number), tuple(f"{name}." for name in names)
    chunks = [c for c in map(group.column, range(group.num_columns)) if f"{c.path_in_schema}.".startswith(prefixes)]
    n_rows, texts = max(1, group.num_rows), [chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"]
    mean = sum(chunk.total_uncompressed_size + 8 * chunk.num_values for chunk in chunks) / n_rows
    # This encoding stores what a text adds to the one before, so it has no dictionary to ask.
    deltas = [chunk for chunk in texts if "DELTA_BYTE_ARRAY" in chunk.encodings]
    shared = [chunk for chunk in texts if "DICTIONARY" in str(chunk.encodings) and chunk not in deltas]

    def rows(longest: float) -> int:
        bounds = (min(chunk.total_uncompressed_size, longest) * chunk.num_values for chunk in shared)
        return _rows_within(mean + sum(bounds) / n_rows + sum(chunk.total_uncompressed_size for chunk in deltas))

    if (safe := rows(float("inf"))) == rows(0) or (safe > 1 and safe * mean >= _WORTH_A_CALL):
        return safe
    paths = [chunk.path_in_schema for chunk in shared]
    batches = reopen(metadata=metadata, read_dictionary=paths).iter_batches(1, [number], names, use_threads=False)
    found = [own for column in getattr(next(batches, None), "columns", ()) for own in _dictionaries(column)]
    lengths = [pyarrow.compute.binary_length(own).to_numpy().max() for own in found if len(own)]
    return rows(max(lengths)) if len(lengths) >= len(shared) else safe

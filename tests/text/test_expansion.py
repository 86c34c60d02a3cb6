"""Small files that stand for gigabytes are read in memory near the size of a record, or meet a stated limit."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastloader.io.paths import file_at
from fastloader.text.readers import arrow, read_records
from fastloader.text.readers.base import Wanted, open_input
from helpers import finish, prepare_bytes, refuses, start_python

TEXT, N_ROWS = "word " * 10**6, 2000
READ = """
    import itertools, re, sys
    import pyarrow.compute, pyarrow.parquet
    from fastloader.io.paths import Path, file_at
    from fastloader.text.readers import read_records
    from fastloader.text.readers.base import Wanted, open_input

    def peak():
        return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    before = peak()
    for name in sys.argv[2:]:
        with open_input(file_at(Path(name)), None, None) as opened:
            records = read_records(opened, None, Wanted(("text",), (), True))
            long = (record for _, record in records if record["text"] != "short")
            for record in itertools.islice(long, int(sys.argv[1])):
                text = record["text"]
                assert len(text if isinstance(text, str) else text[0]["content"]) == 5_000_000, name
        assert record and peak() - before < 300e6, (name, peak() - before)
        record = None
"""


def repeated(n_short=0):
    return pa.DictionaryArray.from_arrays(np.repeat(np.int32([0, 1]), [n_short, N_ROWS]), ["short", TEXT])


def write_parquet(path, column, **options):
    pq.write_table(pa.table({"text": column}), path, compression="zstd", store_schema=False, **options)
    return path


def write_arrow(path, column, new=pa.ipc.new_file, **options):
    table = pa.table({"text": column})
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return path


def small_files(folder):
    flat = write_parquet(folder / "flat.parquet", repeated(), write_statistics=False)
    messages = pa.StructArray.from_arrays([repeated()], ["content"])
    (folder / "flat.parquet.gz").write_bytes(gzip.compress(flat.read_bytes()))
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "%b"}\n' % TEXT.encode()) * N_ROWS)
    write_parquet(folder / "late.parquet", repeated(1000), write_statistics=False)
    write_parquet(
        folder / "nested.parquet", pa.ListArray.from_arrays(range(N_ROWS + 1), messages), write_statistics=False
    )
    write_arrow(folder / "dictionary.arrow", repeated(), compression="zstd")
    write_arrow(folder / "runs.arrows", pa.RunEndEncodedArray.from_arrays([N_ROWS], [TEXT]), pa.ipc.new_stream)


def test_equal_texts_are_expanded_a_few_at_a_time(tmp_path):
    path = write_parquet(tmp_path / "flat.parquet", repeated(), write_statistics=False)
    assert path.stat().st_size < 2000
    finish(start_python(READ, 3, path, write_arrow(tmp_path / "dictionary.arrow", repeated())), timeout=60)


@pytest.mark.slow
def test_memory_stays_low_to_the_end_and_with_other_encodings(tmp_path):
    small_files(tmp_path)
    texts = pa.chunked_array([pa.array([TEXT])] * 200)
    write_parquet(tmp_path / "delta.parquet", texts, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    write_parquet(tmp_path / "plain.parquet", texts, use_dictionary=False)
    one = pa.array([TEXT], pa.string_view()).buffers()
    views = pa.Array.from_buffers(pa.string_view(), 200, [None, pa.py_buffer(one[1].to_pybytes()[:16] * 200), one[2]])
    write_arrow(tmp_path / "views.arrow", views)
    finish(start_python(READ, 200, *tmp_path.iterdir()), timeout=120)


@pytest.mark.parametrize("kind", ["zstd", "lz4", "stream", "archive"])
def test_an_arrow_batch_has_a_limit(tmp_path, monkeypatch, kind):
    new = pa.ipc.new_file if kind in ("zstd", "lz4") else pa.ipc.new_stream
    compression = {"stream": "zstd", "archive": None}.get(kind, kind)
    path = write_arrow(tmp_path / "a.arrow", ["a" * 10**5] * 20, new, compression=compression)
    if kind == "archive":
        path.write_bytes(gzip.compress(path.read_bytes()))
    with open_input(file_at(path), None, None) as opened:
        assert len(list(read_records(opened, None, Wanted(("text",), (), False)))) == 20
    monkeypatch.setattr(arrow, "MAX_UNPACKED_BYTES", 1 << 20)
    with refuses(ValueError, path.name, "batch too large", "smaller batches"):
        prepare_bytes(path, tmp_path / "out")

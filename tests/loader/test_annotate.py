import itertools
import json
import pickle
import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import fastloader as fl
from fastloader.corpus import contents_of
from fastloader.io.folders import LocalFolder
from fastloader.loader import annotating
from helpers import DATA, documents_of, files_in, finish, free_port, prepare_bytes, refuses, start_python

LENGTHS = [5, 9, 1, 0, 30, 2, 7, 7, 3, 12, 4, 6]


def runs_of(n_tokens):
    return mock.patch.multiple(annotating, RUN_TOKENS=n_tokens, RUN_ROWS=0)


@pytest.fixture(autouse=True)
def short_runs():
    with runs_of(20):
        yield


def echo(batch):
    """Returns what it was given, and for padding a value that must not be stored."""
    batch = {name: np.asarray(array) for name, array in batch.items()}
    seen = np.stack([batch[name] for name in ("inputs", "targets", "loss_mask", "positions")], -1)
    return {"seen": np.where(batch["segment_ids"][..., None] > 0, seen, -9), "half": batch["inputs"] / np.float32(2)}


def annotate(corpus, out, function=echo, **options):
    fl.annotate(corpus, function, out, **{"name": "echo", "seq_len": 8, "batch_size": 2, **options})


def stored(corpus, out, name="seen", **options):
    column = contents_of(corpus.attach(out, **options)).columns[name]
    n = corpus.n_documents if column.kind.per == "document" else corpus.n_tokens
    return column.read(np.array([0]), np.array([n]))


def expected(corpus, seq_len=8, per="input", leading=False):
    """What `echo` should leave, pair by pair."""
    tokens, mask = corpus.tokens(0, corpus.n_tokens), corpus.loss_mask(0, corpus.n_tokens)
    entries = np.zeros((corpus.n_documents if per == "document" else corpus.n_tokens, 4), np.int32)
    if leading and per == "input":  # the last token is paired with a separator
        tokens, mask = np.append(tokens, corpus.bos_id), np.append(mask, True)
    for document, (start, stop) in enumerate(itertools.pairwise(corpus.document_offsets)):
        for at in range(start, min(stop + leading, len(tokens)) - 1):
            place = {"input": at, "target": at + 1, "document": document}[per]
            entries[place] += tokens[at], tokens[at + 1], mask[at + 1], (at - start) % seq_len
    return entries


@settings(max_examples=50)
@given(
    lengths=st.lists(st.integers(0, 12), min_size=1, max_size=10).filter(sum),
    seq_len=st.sampled_from([1, 4]),
    run=st.integers(1, 30),
    per=st.sampled_from(["input", "target", "document"]),
    leading=st.booleans(),
    masked=st.booleans(),
)
def test_every_pair_is_stored_at_its_place(tmp_path_factory, lengths, seq_len, run, per, leading, masked):
    n, out = sum(lengths), tmp_path_factory.mktemp("out")
    mask, leading = np.arange(n) // 6 % 2 if masked else None, leading and per != "target"
    if masked:
        mask[np.cumsum([0, *lengths])[:-1].clip(max=n - 1)] = leading
    corpus = fl.Corpus.from_arrays(np.arange(1, n + 1), np.cumsum([0, *lengths]), mask, bos_id=1 if leading else None)
    with runs_of(run), mock.patch("os.fsync"):
        annotate(corpus, out, seq_len=seq_len, per=per, overflow="split")
    np.testing.assert_array_equal(stored(corpus, out), expected(corpus, seq_len, per, leading))


def test_a_view_of_documents_that_start_with_a_separator_has_a_result_for_every_pair(tmp_path):
    corpus = fl.Corpus.from_arrays([1, 10, 11, 1, 20, 21, 1, 30, 31], bos_id=1)
    with refuses(ValueError, "per='input'"):
        annotate(corpus, tmp_path, per="target")
    annotate(corpus, tmp_path, seq_len=3, overflow="error")
    rows = fl.Columns(fl.Packed(corpus.attach(tmp_path).select([2, 0, 2]), 8), ["seen"]).rows([0])
    np.testing.assert_array_equal(rows["seen"][..., :2], np.stack([rows["inputs"], rows["targets"]], -1))


def test_the_function_gets_the_rows_of_packed(tmp_path):
    corpus, batches = documents_of(LENGTHS, first=1), []
    with runs_of(1000):
        annotate(corpus, tmp_path, lambda batch: batches.append(batch) or echo(batch), batch_size=4)
    wanted = list(fl.Loader(fl.Packed(corpus, 8), 4, epochs=1))
    for batch, other in zip(batches, wanted, strict=True):
        assert batch.keys() == other.keys() - {"valid"}
        for name, array in batch.items():
            assert isinstance(array, jax.Array) and array.dtype == other[name].dtype
            np.testing.assert_array_equal(array, other[name])


@pytest.mark.parametrize("per", ["input", "document"])
def test_ranks_and_batch_sizes_write_the_same_bytes(tmp_path, per):
    corpus = documents_of(LENGTHS)
    annotate(corpus, tmp_path / "one", per=per)
    for rank in 2, 6, 0, 4, 1, 5:
        annotate(corpus, tmp_path / "many", per=per, rank=rank, world_size=7, batch_size=rank + 1)
    with refuses(ValueError, "many", "unfinished", "every rank"):
        corpus.attach(tmp_path / "many")
    annotate(corpus, tmp_path / "many", per=per, rank=3, world_size=7)
    assert files_in(tmp_path / "one") == files_in(tmp_path / "many")
    assert sorted(path.name for path in (tmp_path / "one").iterdir()) == ["annotations.json", "columns"]


def test_a_kill_before_any_write_loses_only_that_shard(tmp_path):
    corpus, move_in, calls = documents_of([7, 8, 5] * 3, first=1), LocalFolder.move_in, []

    def counted(batch):
        calls.append(int(np.asarray(batch["inputs"]).max()) // 20)  # the shard
        return {"seen": echo(batch)["seen"]}

    annotate(corpus, tmp_path / "whole", counted, batch_size=4)
    assert calls == [0, 1, 2]
    for n_writes in range(8):  # the plan, a column and a record for each shard, and annotations.json
        out, left = tmp_path / str(n_writes), iter(range(n_writes))

        def dying(*args, left=left, **options):
            if next(left, None) is None:
                raise KeyboardInterrupt
            move_in(*args, **options)

        with mock.patch.object(LocalFolder, "move_in", dying), pytest.raises(KeyboardInterrupt):
            annotate(corpus, out, counted, batch_size=4)
        with refuses(ValueError, "unfinished"):
            corpus.attach(out)
        calls.clear()
        annotate(corpus, out, counted, batch_size=4)
        assert calls == [0, 1, 2][max(0, n_writes - 1) // 2 :]
        assert files_in(out) == files_in(tmp_path / "whole")


def test_a_rerun_replaces_only_what_is_missing(tmp_path):
    corpus, function = documents_of(LENGTHS), mock.Mock(side_effect=echo)
    annotate(corpus, tmp_path, batch_size=8)
    whole = files_in(tmp_path)
    with runs_of(7):  # a folder keeps the cuts that it was begun with
        annotate(corpus, tmp_path, function)
        assert not function.called
        min((tmp_path / "columns").iterdir()).unlink()
        with refuses(FileNotFoundError, ".column", "annotate again"):
            corpus.attach(tmp_path)
        annotate(corpus, tmp_path, function, batch_size=8)
    assert function.call_count == 1 and files_in(tmp_path) == whole


def test_a_rank_may_find_that_another_has_finished_the_folder(tmp_path):
    corpus, out = documents_of(LENGTHS), tmp_path / "out"
    annotate(corpus, tmp_path / "alone")

    def overtaken(batch):
        annotate(corpus, out)
        return echo(batch)

    annotate(corpus, out, overtaken)
    assert files_in(out) == files_in(tmp_path / "alone")


def test_a_bucket_gets_the_same_bytes(tmp_path, remote, server):
    corpus, options = documents_of(LENGTHS), {"storage_options": remote.options}
    annotate(corpus, remote.url, rank=1, world_size=2, **options)
    with refuses(ValueError, remote.url, "unfinished"):
        corpus.attach(remote.url, **options)
    annotate(corpus, remote.url, rank=0, world_size=2, **options)
    np.testing.assert_array_equal(stored(corpus, remote.url, **options), expected(corpus))
    if remote.options["endpoint"] == server.endpoint:
        annotate(corpus, tmp_path)
        files = [{name: data for name, data in files_in(own).items() if data} for own in (tmp_path, remote.folder)]
        assert files[0] == files[1]
        web = remote.url.replace("s3:/", server.endpoint)
        np.testing.assert_array_equal(stored(corpus, web), expected(corpus))
        with refuses(FileNotFoundError, "no annotations.json"):
            corpus.attach(f"{web}/nothing")


@pytest.mark.parametrize("finished", [False, True])
def test_a_rerun_with_other_values_is_refused(tmp_path, finished):
    corpus = documents_of([5, 6, 7, 8, 9, 4, 5])
    annotate(corpus, tmp_path, world_size=1 if finished else 2)
    for name, value in ("name", "other"), ("seq_len", 9), ("per", "document"), ("overflow", "error"):
        with refuses(ValueError, tmp_path, f"{name} was", repr(value), "new folder"):
            annotate(corpus, tmp_path, **{name: value})
    with refuses(ValueError, "tokens was"):
        annotate(documents_of([5, 6, 7, 8, 9, 4, 5], first=1), tmp_path)
    if not finished:
        with refuses(ValueError, "'seen': 'int32[4]'", "'other': 'int32[]'"):
            annotate(corpus, tmp_path, lambda batch: {"other": batch["inputs"]})


def test_attach_refuses_another_corpus(tmp_path):
    tokens = np.array([1, 2, 0, 3, 4, 5, 0, 6, 0])
    annotate(corpus := fl.Corpus.from_arrays(tokens, [0, 3, 7, 9]), tmp_path)
    others = {
        "n_tokens was 9 but is 7": corpus.select([0, 1]),
        "tokens was": fl.Corpus.from_arrays(tokens[::-1], [0, 3, 7, 9]),
        "documents was": fl.Corpus.from_arrays(tokens, [0, 4, 7, 9]),
        "n_documents was 3 but is 2": fl.Corpus.from_arrays(tokens, eos_id=4),
        "leading_separators": fl.Corpus.from_arrays(tokens, [0, 3, 7, 9], bos_id=1),
        "loss_mask": fl.Corpus.from_arrays(tokens, [0, 3, 7, 9], tokens > 2),
        "where documents start": fl.Corpus.from_arrays(tokens),
    }
    for words, other in others.items():
        with refuses(ValueError, words):
            other.attach(tmp_path)
    same = fl.Corpus.from_arrays(tokens.astype(np.uint8), eos_id=0)
    np.testing.assert_array_equal(stored(same, tmp_path), expected(corpus))


def test_attach_refuses_an_edit_that_only_the_checksums_show(tmp_path):
    for name, letter in ("a", "a"), ("b", "b"):
        prepare_bytes([{"text": "x" * 100 + letter + "x" * 4000}], tmp_path / name, val=0, test=0)
    annotate(fl.open_corpus(tmp_path / "a/train"), tmp_path / "out", batch_size=512)
    with refuses(ValueError, "another corpus", "checksums"):
        fl.open_corpus(tmp_path / "b/train").attach(tmp_path / "out")


def test_attach_refuses_a_damaged_folder(tmp_path):
    corpus, path = documents_of(LENGTHS), tmp_path / "annotations.json"
    with refuses(FileNotFoundError, "annotations.json", "annotate"):
        corpus.attach(tmp_path)
    annotate(corpus, tmp_path)
    text = path.read_text()
    edits = {
        "damaged": text[:-9],
        "checksum": text.replace("float32", "float16").replace("float64", "float16"),
        "Upgrade": text.replace('"format_version": 1', '"format_version": 2'),
    }
    for words, edited in edits.items():
        path.write_text(edited)
        with refuses(ValueError, path, words):
            corpus.attach(tmp_path)
    path.write_text(text)
    (cut := min((tmp_path / "columns").iterdir())).write_bytes(b"1")
    with refuses(ValueError, cut, "annotate again"):
        corpus.attach(tmp_path)
    annotate(corpus, tmp_path)
    np.testing.assert_array_equal(stored(corpus, tmp_path), expected(corpus))


@pytest.mark.parametrize(
    "result, kind, words",
    [
        (np.zeros((2, 8)), TypeError, "returned a ndarray"),
        ({}, TypeError, "a dict"),
        ({1: np.zeros((2, 8))}, TypeError, "keys [1]"),
        ({"_x": np.zeros((2, 8))}, ValueError, "'_x' could not be attached"),
        ({"x": np.zeros(2)}, ValueError, "'x' has the shape [2], but must be [2, 8, ...]"),
        ({"x": np.zeros((2, 7, 3))}, ValueError, "[2, 7, 3]"),
        ({"x": np.zeros((2, 8, 0))}, ValueError, "[2, 8, 0]"),
        ({"x": np.full((2, 8), "a")}, TypeError, "numbers"),
        ({"x": {"y": np.zeros((2, 8))}}, TypeError, "numbers"),
        ({"x": [[1], [1, 2]]}, ValueError, "The result 'x'"),
    ],
)
def test_bad_results_are_refused_and_leave_nothing(tmp_path, result, kind, words):
    with refuses(kind, words):
        annotate(documents_of(LENGTHS), tmp_path / "out", lambda batch: result)
    assert not (tmp_path / "out").exists()


def test_results_must_not_change_their_shape(tmp_path):
    widths = itertools.count(1)
    with refuses(ValueError, "float64[1]", "float64[2]"):
        annotate(documents_of(LENGTHS), tmp_path, lambda batch: {"x": np.zeros((2, 8, next(widths)))})


def test_bad_arguments_are_refused_before_the_model_runs(tmp_path):
    corpus, never = documents_of(LENGTHS), mock.Mock(side_effect=AssertionError)
    for options, kind, words in [
        ({"overflow": "truncate"}, ValueError, "'split', 'error'"),
        ({"overflow": "error"}, ValueError, "Document 4 of the in-memory corpus has 29 pairs"),
        ({"per": "token"}, ValueError, "per must be"),
        ({"name": None}, TypeError, "name must be"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank must be at most 1"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"sharding": NamedSharding(jax.make_mesh((4,), ("data",)), P("data"))}, ValueError, "batch_size=2"),
    ]:
        with refuses(kind, words):
            annotate(corpus, tmp_path, never, **options)
    with refuses(ValueError, "overflow='split'"):
        annotate(documents_of([20], np.ones(20, bool)), tmp_path, never)
    with refuses(ValueError, "annotate needs to know where documents start"):
        annotate(fl.Corpus.from_arrays(np.arange(9)), tmp_path, never)
    (tmp_path / "train.bin").touch()
    with refuses(FileExistsError, "train.bin", "new folder"):
        annotate(corpus, tmp_path, never)


def test_batches_have_the_sharding(tmp_path):
    corpus, sharding = documents_of(LENGTHS), NamedSharding(jax.make_mesh((2, 4), ("rows", "seq")), P("rows", "seq"))

    def checked(batch):
        assert all(array.sharding == sharding for array in batch.values())
        return {"targets": batch["targets"]}

    annotate(corpus, tmp_path, checked, sharding=sharding)
    np.testing.assert_array_equal(stored(corpus, tmp_path, "targets"), expected(corpus)[:, 1])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, bool, np.uint8, ">i8", np.complex64])
def test_dtypes_and_shapes_are_kept(tmp_path, dtype):
    corpus, table = documents_of([4, 6, 5]), (np.arange(15 * 6).reshape(15, 3, 2) % 7).astype(dtype)
    annotate(corpus, tmp_path, lambda batch: {"x": table[np.asarray(batch["inputs"])].swapaxes(2, 3)})
    wanted = table.swapaxes(1, 2).astype(table.dtype.newbyteorder("="))
    wanted[[3, 9, 14]] = 0
    found = stored(pickle.loads(pickle.dumps(corpus)), tmp_path, "x")
    assert found.dtype == wanted.dtype and found.shape == wanted.shape and found.tobytes() == wanted.tobytes()


def test_documents_are_summed_in_64_bits_and_stored_in_32(tmp_path):
    corpus, shape = documents_of([1001, 3]), (2, 512)

    def parts(batch):
        real, first = np.asarray(batch["segment_ids"]) > 0, np.asarray(batch["inputs"]) == 0
        return {
            "ones": np.where(real, 1, np.nan).astype(jnp.bfloat16),  # which cannot count past 256
            "floats": np.where(first, 2**24, 1).astype(np.float32),
            "flags": real,
            "bytes": np.full(shape, 255, np.uint8),
        }

    annotate(corpus, tmp_path / "a", parts, per="document", seq_len=512)
    found = {name: corpus.attach(tmp_path / "a").column(name) for name in ("ones", "floats", "flags", "bytes")}
    assert {name: (values.dtype.name, values.tolist()) for name, values in found.items()} == {
        "ones": ("float32", [1000, 2]),
        "floats": ("float32", [np.float32(2**24 + 999), 2]),
        "flags": ("int32", [1000, 2]),
        "bytes": ("uint32", [255_000, 510]),
    }
    with refuses(ValueError, "'n' adds up to 1073741824000", "int32", "floats"):
        annotate(corpus, tmp_path / "b", lambda _: {"n": np.full(shape, 2**30, np.int32)}, per="document", seq_len=512)


def test_it_holds_about_one_shard_and_shows_progress(tmp_path, capsys):
    corpus, result = documents_of([100] * 160), {"x": np.ones((2, 128, 1024), np.uint8)}
    annotate(documents_of([9]), tmp_path / "warm")
    with runs_of(4000):
        tracemalloc.start()
        annotate(corpus, tmp_path / "out", lambda batch: result, seq_len=128, name="teacher")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert 1 < peak / (4000 * 1024) < 1.3
    assert "teacher: 100%" in (shown := capsys.readouterr().err) and "16.0k/16.0k" in shown


def test_the_stored_sample_opens_and_is_still_what_is_written(tmp_path):
    sample, corpus = DATA / "annotations-v1", fl.open_corpus(DATA / "v2/sharded/train")

    def model(batch):
        return {
            "pair": echo(batch)["seen"][..., :2].astype(np.uint16),
            "half": echo(batch)["half"].astype(jnp.bfloat16),
        }

    for per in "input", "document":
        np.testing.assert_array_equal(stored(corpus, sample / per, "pair"), expected(corpus, per=per)[:, :2])
        with runs_of(corpus.n_tokens // 2 + 1):
            annotate(corpus, tmp_path / per, model, per=per, overflow="split", batch_size=64)
    np.testing.assert_array_equal(stored(corpus, sample / "input", "half"), expected(corpus)[:, 0] / 2)
    assert files_in(tmp_path).keys() == files_in(sample).keys()  # the files are named by their content
    listed = json.loads((sample / "input/annotations.json").read_text())  # as docs/reference/columns.md describes it
    parts = [np.fromfile(sample / f"input/columns/{own['pair'][:32]}.column", "<u2") for own in listed["checksums"]]
    np.testing.assert_array_equal(np.concatenate(parts).reshape(-1, 2), expected(corpus)[:, :2])


@pytest.mark.slow
def test_a_function_may_return_tensors(tmp_path):
    torch, corpus = pytest.importorskip("torch"), documents_of(LENGTHS)
    annotate(corpus, tmp_path, lambda batch: {"x": torch.tensor(np.array(batch["inputs"])).bfloat16().requires_grad_()})
    assert (found := stored(corpus, tmp_path, "x")).dtype == jnp.bfloat16 and (found == expected(corpus)[:, 0]).all()


RANK = """
    import sys
    import jax, numpy as np, fastloader as fl
    from fastloader.loader import annotating
    from helpers import documents_of, refuses

    out, rank, port = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    address = f"127.0.0.1:{port}"
    alone = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, rank, **alone)
    annotating.RUN_TOKENS, annotating.RUN_ROWS = 20, 0
    arguments = documents_of([5, 9, 30, 2, 7] * 20), lambda batch: {"x": batch["targets"] * 2}
    options = dict(name="twice", seq_len=8, batch_size=4)
    with refuses(ValueError, "2 JAX processes", "rank=jax.process_index()"):
        fl.annotate(*arguments, out, **options)
    options |= dict(rank=rank, world_size=2)
    on = lambda devices: jax.NamedSharding(jax.sharding.Mesh(devices, ("data",)), jax.P("data"))
    with refuses(ValueError, "other processes", "jax.local_devices()"):
        fl.annotate(*arguments, out, sharding=on(jax.devices()), **options)
    fl.annotate(*arguments, out, sharding=on(jax.local_devices()) if rank else None, **options)
"""


@pytest.mark.slow
def test_two_jax_processes_share_a_folder(tmp_path):
    port, env = free_port(), {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    for process in [start_python(RANK, tmp_path / "two", rank, port, env=env) for rank in range(2)]:
        finish(process)
    corpus = documents_of([5, 9, 30, 2, 7] * 20)
    annotate(corpus, tmp_path / "one", lambda batch: {"x": batch["targets"] * 2}, name="twice")
    assert files_in(tmp_path / "one") == files_in(tmp_path / "two")

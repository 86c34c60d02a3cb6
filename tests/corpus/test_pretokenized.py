"""Records with `input_ids`: in `pack_stream`, and in place in the folders of `save_to_disk`."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastloader as fl
from fastloader.cli import main
from fastloader.corpus.formats import huggingface
from fastloader.corpus.tokenized import tokens_and_mask
from helpers import Remote, assert_same, epoch, refuses, take

BAD_RECORDS = [
    ({"labels": [6, 7, -100]}, "shifted"),
    ({"labels": [5, 6]}, "2 entries"),
    ({"completion_mask": [0, 2, 1]}, "other than 0 and 1"),
    ({"attention_mask": [1, 1]}, "attention_mask"),
]


def records(n, seed=0):
    """With padding on either side, empty rows, and masks that are null in some rows."""
    random, found = np.random.default_rng(seed), []
    for i in range(n):
        left, size, right = random.integers(0, [3, 12, 3]).tolist()
        ids = np.pad(100 * i + 1 + np.arange(size + 2 * (i == 0)), (left, right))
        flags = random.random((3, len(ids))) < 0.8
        masks = {"labels": np.where(flags[0], ids, -100), "completion_mask": flags[1], "assistant_masks": 1 * flags[2]}
        masks = {name: None if random.random() < 0.2 and i else mask.tolist() for name, mask in masks.items()}
        found.append({"input_ids": ids.tolist(), "attention_mask": (1 * (ids > 0)).tolist(), **masks})
    return found


def copy_of(rows):
    """What the records mean, a token at a time."""
    tokens, mask, offsets = [], [], [0]
    for row in rows:
        for t, token in enumerate(row["input_ids"]):
            value = {name: column[t] for name, column in row.items() if isinstance(column, list)}
            if value.get("attention_mask", 1):
                tokens.append(token)
                mask.append(value.get("labels") != -100 and all(v for name, v in value.items() if "mask" in name))
        offsets.append(len(tokens))
    return fl.Corpus.from_arrays(tokens, offsets, mask if rows[0].keys() - {"input_ids", "attention_mask"} else None)


def save(folder, *tables, rows_per_batch=4, **options):
    """Files are listed against the order of their names."""
    folder.mkdir(exist_ok=True)
    names = [f"data-{len(tables) - i}.arrow" for i in range(len(tables))]
    for name, table in zip(names, tables, strict=True):
        with pa.ipc.new_stream(folder / name, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, rows_per_batch)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    return folder


def contents(corpus):
    n = corpus.n_tokens
    return [corpus.tokens(0, n), corpus.loss_mask(0, n), corpus.document_offsets, corpus.has_loss_mask]


def test_pack_stream_applies_masks_and_removes_padding(caplog):
    (batch,) = fl.pack_stream([{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}], 4, 1)
    assert batch["targets"][batch["loss_mask"]].tolist() == [7, 8]
    copy = copy_of(rows := records(50))
    masks = np.split(copy.loss_mask(0, copy.n_tokens), copy.document_offsets[1:-1])
    plain = [{"input_ids": copy.document(i), "loss_mask": mask} for i, mask in enumerate(masks)]
    assert_same(list(fl.pack_stream(rows, 8, 4)), list(fl.pack_stream(plain, 8, 4)))
    assert_same([tokens_and_mask(row)[0] for row in rows], [row["input_ids"] for row in plain])
    assert not caplog.text
    (batch,) = fl.pack_stream([{"input_ids": [5, 0, 7], "attention_mask": [1, 0, 1]}] * 2, 2, 1)
    assert batch["targets"].tolist() == [[7, 7]] and caplog.text.count("between real tokens") == 1


@pytest.mark.parametrize("fields, words", BAD_RECORDS)
def test_pack_stream_names_a_bad_record(fields, words):
    with refuses(ValueError, "sample 1", words):
        list(fl.pack_stream([[1, 2], {"input_ids": [5, 6, 7], **fields}], 4, 1))


@settings(max_examples=30)
@given(st.integers(0, 999), st.integers(1, 30), st.sets(st.sampled_from(list(records(1)[0])[1:])), st.data())
def test_a_folder_opens_as_its_records(tmp_path_factory, seed, n, columns, data):
    table = pa.Table.from_pylist(records(n, seed)).select(["input_ids", *sorted(columns)])
    kind = data.draw(st.sampled_from([pa.list_(pa.int32()), pa.large_list(pa.int64()), pa.list_(pa.uint16())]))
    table, cut = table.set_column(0, "input_ids", table[0].cast(kind)), data.draw(st.integers(0, n))
    folder = save(tmp_path_factory.mktemp("a"), table[:cut], table[cut:], rows_per_batch=data.draw(st.integers(1, 9)))
    corpus, copy = (
        fl.open_corpus(folder, read=data.draw(st.sampled_from(["mmap", "pread"]))),
        copy_of(table.to_pylist()),
    )
    assert_same(contents(corpus), contents(copy))
    assert_same(*(epoch(fl.Windows(own, 5, pad=True, segments=True)) for own in (corpus, copy)))


def test_columns_of_any_type_may_lie_before_the_ids(tmp_path):
    others = {
        "text": ["a", None],
        "view": pa.array(["a" * 40, "b"], pa.string_view()),
        "messages": [[{"role": "user", "parts": [1.5]}], []],
        "category": pa.array(["x", "y"]).dictionary_encode(),
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
        "union": pa.UnionArray.from_dense(
            pa.array([0, 0], pa.int8()), pa.array([0, 1], pa.int32()), [pa.array([1, 2])]
        ),
        "labels": [None, None],
        "loss_mask": [[0.0, 1.0], [1.0, 0.0]],
    }
    table = pa.table({**others, "input_ids": pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2))})
    assert_same(
        contents(fl.open_corpus(save(tmp_path, table))), [range(1, 5), np.array([0, 1, 1, 0]), range(0, 5, 2), True]
    )


def test_what_datasets_saves_opens_from_disk_and_from_a_bucket(server, monkeypatch, capsys):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(huggingface, "_CACHE_BYTES", 0)
    remote, rows = Remote(server), records(2200)
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(remote.folder, num_shards={"train": 2})
    datasets.load_from_disk(remote.folder)["train"].filter(lambda ids: len(ids) > 3, input_columns="input_ids")
    assert list(remote.folder.glob("train/cache-*.arrow"))
    with refuses(ValueError, "each split", "'train'"):
        remote.open()
    far, near = remote.both("train")
    monkeypatch.setattr(huggingface, "_scan", None)  # from here on, the cache must serve
    corpora = copy_of(rows), near, far, pickle.loads(pickle.dumps(near)), pickle.loads(pickle.dumps(far))
    first, *others = (iter(fl.Loader(fl.Packed(c, 32, shift=False), 8, output="numpy")) for c in corpora)
    expected = take(first, 12)
    for batches in others:
        assert_same(take(batches, 12), expected)
        first.set_state(state := batches.get_state())
        others[0].set_state(state)
    assert main(["inspect", str(remote.folder / "train"), "--verify", "--seq-len=16", "--step=0", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["path"], report["n_documents"]) == ("Arrow", str(remote.folder / "train"), 2200)


def test_block_shuffle_reads_a_bucket(server):
    remote, rows = Remote(server), [{"input_ids": row["input_ids"]} for row in records(60)]
    save(remote.folder, pa.Table.from_pylist(rows))
    blocks = fl.BlockShuffle(block_tokens=64, width=2)
    loaders = (fl.Loader(fl.Packed(c, 8, shuffle=blocks), 4, output="numpy") for c in (remote.open(), copy_of(rows)))
    assert_same(*(take(loader, 20) for loader in loaders))


def test_a_web_server_serves_a_dataset_by_its_state_file(server):
    remote, rows = Remote(server), records(9)
    save(remote.folder, pa.Table.from_pylist(rows))
    url = f"{server.endpoint}/bucket/{remote.folder.name}/state.json"
    assert_same(contents(fl.open_corpus(url)), contents(copy_of(rows)))


@pytest.mark.parametrize(
    "fields, words",
    [*BAD_RECORDS, ({"attention_mask": [1, 0, 1]}, "between real tokens"), ({"input_ids": None}, "null")],
)
def test_a_bad_row_is_named(tmp_path, fields, words):
    good = {name: [1, 1, 1] for name in ("input_ids", *fields)}
    with refuses(ValueError, "Row 5", "data-1.arrow", words):
        fl.open_corpus(save(tmp_path, pa.Table.from_pylist([good] * 5 + [{**good, "input_ids": [5, 6, 7], **fields}])))


def test_what_cannot_be_read_in_place_is_refused(tmp_path):
    ids = pa.table({"input_ids": [[1, 2]]})
    for tables, words in [
        ([pa.table({"text": ["a"]})], "fastloader prepare"),
        ([pa.table({"input_ids": [[1.0]]})], "integer ids"),
        ([pa.table({"input_ids": [[1, None]]})], "null within"),
        ([ids.append_column("labels", [[1]])], "list of numbers"),
        ([ids, ids.append_column("labels", [[[1, 2]]])], "no loss mask"),
        ([ids[:0]], "no tokens"),
    ]:
        with refuses(ValueError, words):
            fl.open_corpus(save(tmp_path, *tables))
    with refuses(ValueError, "compressed"):
        fl.open_corpus(save(tmp_path, ids, compression="zstd"))
    with refuses(ValueError, "open its folder"):
        fl.open_corpus(tmp_path / "*.arrow")
    (tmp_path / "data-1.arrow").unlink()
    with refuses(FileNotFoundError, "data-1.arrow", "lists it"):
        fl.open_corpus(tmp_path)
    (tmp_path / "state.json").write_text('{"_data_files": [')
    with refuses(ValueError, "state.json", "damaged"):
        fl.open_corpus(tmp_path)


def test_damage_is_refused_unless_it_only_changes_values_or_names(tmp_path):
    """Arrow has no checksum, so a changed id cannot be noticed. A changed size or place must be."""
    rows = [{"text": "ab", "input_ids": [77, 77, 77]}] * 3
    path = save(tmp_path, pa.Table.from_pylist(rows), rows_per_batch=2) / "data-1.arrow"
    whole = path.read_bytes()
    for data in *(whole[:n] for n in range(0, len(whole), 4)), whole + whole:
        path.write_bytes(data)
        with refuses(ValueError, "data-1.arrow", "damaged"):
            fl.open_corpus(tmp_path)
    for at in range(len(whole)):
        for flip in 8, 255:
            path.write_bytes(whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :])
            try:
                corpus = fl.open_corpus(tmp_path)
            except fl.FastloaderError:
                continue
            assert corpus.n_tokens == 9 and np.sum(corpus.tokens(0, 9) != 77) <= 1, at


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"seq_lengths": [2, 2]}, "fastloader prepare"),
        ({"seq_start_id": [0, 2]}, "fastloader prepare"),
        ({"position_ids": [0, 1, 0, 1]}, "fastloader prepare"),
        ({"attention_mask": [1, 1, 2, 2]}, "fastloader prepare"),
        ({"assistant_mask": [0, 0, 1, 1]}, "is not read"),
        ({"position_ids": [0, 1, 2, 3]}, None),
        ({"position_ids": [[0, 1], [0, 1]]}, None),
    ],
)
def test_records_in_place_stay_whole_and_draw_a_warning(tmp_path, caplog, fields, words):
    rows = [{"Input_IDs": [5, 6, 7, 8], "Labels": [-100, 6, 7, 8], **fields}] * 6
    plain = [{"input_ids": [5, 6, 7, 8], "labels": [-100, 6, 7, 8]}] * 6
    assert_same(contents(fl.open_corpus(save(tmp_path, pa.Table.from_pylist(rows)))), contents(copy_of(plain)))
    assert_same(list(fl.pack_stream(rows, 8, 2)), list(fl.pack_stream(plain, 8, 2)))
    assert [words in r.message and next(iter(fields)) in r.message for r in caplog.records] == [True] * 2 * bool(words)


def test_a_row_with_no_mask_among_others_draws_a_warning(tmp_path, caplog):
    rows = [{"input_ids": [5, 6], "labels": labels} for labels in ([-100, 6], None, None)]
    fl.open_corpus(save(tmp_path, pa.Table.from_pylist(rows)))
    list(fl.pack_stream(rows, 8, 2))
    assert "2 records with no loss mask" in caplog.messages[0] and "sample 1" in caplog.messages[1]

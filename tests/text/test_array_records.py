"""ArrayRecord as an input. The examples are those that the tfrecord package wrote, and the library writes the files."""

import gzip
import struct

import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import fastloader as fl
from helpers import DATA, prepare_bytes, refuses, texts_in
from token_files import documents

TFRECORD = DATA / "containers/examples.tfrecord"


def stored_examples():
    data = TFRECORD.read_bytes()
    while data:
        (size,) = struct.unpack_from("<Q", data)
        yield data[12 : 12 + size]
        data = data[16 + size :]


CAFE, TWO, IDS_AS_TEXT, ONE_ID, LABELLED, LATIN_1 = stored_examples()
TEXTS, ALL = ["Caf\xe9 one", "Two"], {"val": 0, "test": 0}


def write(path, records, options="group_size:1"):
    path.parent.mkdir(exist_ok=True)
    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path


@pytest.mark.parametrize("options", ["group_size:1", "group_size:3,uncompressed", "brotli:6"])
def test_text_and_kept_columns(tmp_path, options):
    write(tmp_path / "in/c4.array_record-00000-of-00001", [CAFE, TWO] * 2, options)
    prepare_bytes(tmp_path / "in", tmp_path / "out", keep=["score", "year"], **ALL)
    corpus = fl.open_corpus(tmp_path / "out")
    assert texts_in(tmp_path / "out") == TEXTS * 2 and corpus.origin(2).line == 3
    assert corpus.column("score").tolist() == [0.5, 1.5] * 2 and corpus.column("year").tolist() == [1999, -1] * 2


@pytest.mark.parametrize("text_field", [None, "input_ids"])
def test_ids_under_their_usual_names(tmp_path, text_field):
    fl.prepare(
        write(tmp_path / "a.bin", [IDS_AS_TEXT, ONE_ID, LABELLED]), tmp_path / "out", text_field=text_field, **ALL
    )
    corpus = fl.open_corpus(tmp_path / "out")
    assert documents(corpus) == [[5, 300, 70000], [9], [5, 6, 7]] and corpus.loss_mask(4, 7).tolist() == [0, 1, 1]


def test_from_a_bucket_and_an_archive(remote, tmp_path):
    path = write(remote.folder / "a.arrayrecord", [CAFE, TWO])
    (remote.folder / "b.array_record.gz").write_bytes(gzip.compress(path.read_bytes()))
    remote.upload()
    prepare_bytes(remote.url, tmp_path, storage_options=remote.options, **ALL)
    assert texts_in(tmp_path) == TEXTS * 2


def test_bad_records_are_named_or_counted(tmp_path):
    path = write(tmp_path / "a.array_record", [CAFE, b'{"text": "JSON"}', LATIN_1, b"", TWO])
    with refuses(ValueError, path.name, " 2: not a tf.Example", "JSON", "iterable"):
        prepare_bytes(path, tmp_path / "refused")
    manifest = prepare_bytes(path, tmp_path / "out", on_error="skip", **ALL)
    assert texts_in(tmp_path / "out") == TEXTS and manifest.skipped == {"not a tf.Example": 2, "invalid UTF-8": 1}


@pytest.mark.parametrize("options", ["group_size:1", "group_size:3"])
def test_records_of_text_or_json(tmp_path, run, options):
    def read(records, **others):
        corpus = run(write(tmp_path / "a.array_record", records, options), tokenizer="bytes", **others)
        return [corpus.decode(ids[:-1]) for ids in documents(corpus)]

    texts, objects = (
        ["\n\nCaf\xe9", '{"a": 1} is JSON'],
        [b'{"text": "Caf\\u00e9 one", "n": 1}', b'{"text":\n"Two", "n": 2}'],
    )
    assert read([b"", *map(str.encode, texts)]) == [text.strip() for text in texts]
    assert read([b"Caf\xe9"], encoding="cp1252") == ["Caf\xe9"]
    assert read([b" ", *objects, b""], keep="n") == TEXTS and run.manifest.skipped == {"blank": 2}
    assert read([b'{"input_ids": [104, 105, 256]}']) == ["hi"]
    assert read([objects[1], b"words"], format="text") == [objects[1].decode(), "words"]
    for records, words in (
        ([objects[0], b"words"], "format='text'"),
        ([b"a", b"\xe9"], "encoding="),
        ([b"a", b"\5\0"], "iterable"),
    ):
        with refuses(ValueError, "a.array_record, row 2", words):
            read(records)


def test_a_bad_first_record_costs_only_itself(tmp_path, run):
    for first, good in (CAFE[:9], TWO), (b"\n\0", TWO), (b"words", b'{"text": "Two"}'):
        corpus = run(write(tmp_path / "a.array_record", [first, good, good]), tokenizer="bytes", on_error="skip")
        assert documents(corpus) == [[*b"Two", 256]] * 2 and sum(run.manifest.skipped.values()) == 1


def test_inputs_beside_targets_are_refused_with_advice(tmp_path, run):
    entries = (b"\n%c\n%c%b\x12\5\x1a\3\n\1\7" % (len(key) + 9, len(key), key) for key in (b"inputs", b"targets"))
    features = b"".join(entries)
    for text_field in None, "targets":
        with refuses(ValueError, "two halves", "{'input_ids': inputs + targets}"):
            run(write(tmp_path / "a.array_record", [b"\n%c%b" % (len(features), features)]), text_field=text_field)


def test_damage_is_refused(tmp_path):
    data = write(path := tmp_path / "a.array_record", [CAFE, TWO] * 3, "group_size:1,uncompressed").read_bytes()
    for i, damaged in enumerate([data[:1000], data[:-1000], data.replace(b"Two", b"Ten"), b"plain words"]):
        path.write_bytes(damaged)
        with pytest.raises(fl.FastloaderError, match=rf"{path.name}.*damaged file: \w"):
            prepare_bytes(path, tmp_path / str(i))


def test_other_containers_are_refused_by_name(tmp_path):
    for path, name in (TFRECORD, "TFRecord"), (DATA / "containers/litdata-arrays/chunk-0-0.bin", "LitData"):
        with refuses(ValueError, path.name, name):
            prepare_bytes(path, tmp_path / name)


def test_naming_the_feature_of_the_ids_says_how_to_store_them(tmp_path):
    with refuses(ValueError, "'text' holds ids", "text_field='input_ids'"):
        prepare_bytes(write(tmp_path / "a.bin", [IDS_AS_TEXT]), tmp_path / "out", text_field="text")

"""A field that may say what to learn is obeyed or counted, wherever it is and whatever it holds."""

import pytest

import fastloader as fl
from chat_helpers import call, reply, shown, user, written
from helpers import refuses
from token_files import documents

IDS, PLAIN, KINDS = [11, 12, 13, 7, 7], {"prompt": "q", "completion": "a"}, ["jsonl", "parquet", "csv"]


def counts(run, *words):
    return [sum(n for what, n in run.manifest.altered.items() if word in what) for word in words]


@pytest.mark.parametrize("kind", KINDS)
def test_a_false_flag_is_counted_where_it_is_not_obeyed(run, tmp_path, kind):
    for record, flag, options in [
        ({"text": "a", "label": 0}, "train", {}),
        (PLAIN, "label", {}),
        ({"input_ids": IDS, "label": 0}, "Weight", {}),
        ({"chosen_ids": [1, 2], "rejected_ids": [1, 3]}, "weight", {"preferences": True}),
    ]:
        path = written(tmp_path, [record | {flag: 1}] * 40 + [record | {flag: 0}], kind)
        assert run(path, tokenizer="bytes", **options).n_documents % 41 == 0
        assert counts(run, f"although {flag!r}", "") == [1, 1]
    run(path, keep=flag, **options)
    assert not run.manifest.altered


def test_a_stream_warns(caplog):
    list(fl.pack_stream([{"input_ids": IDS, "train": False, "position_ids": [0, 1, 2, 2, 2]}], 8, 1))
    assert "although 'train'" in caplog.text and "position_ids shows" in caplog.text


@pytest.mark.parametrize("kind", KINDS[:2])
def test_flags_inside_objects(run, chat, tmp_path, kind):
    path = written(tmp_path, [{"d": PLAIN | {"train": False}}], kind)
    with refuses(ValueError, "labelled false", "keep=['d.train']"):
        run(path, **chat, text_field=["d.prompt", "d.completion"])
    run(path, **chat, text_field=["d.prompt", "d.completion"], keep="d.train")
    assert counts(run, "marks them as bad", "") == [1, 1]
    messages = [user("q"), reply("a", metadata={"weight": 0}, tool_calls=[call("f", train=0) | {"weight": 0}])]
    run(written(tmp_path, [{"messages": messages, "meta": {"train": False, "label": 0}}] * 40, kind), **chat)
    assert counts(run, "'meta.train'", "'metadata.weight'", "'tool_calls.weight'", "") == [40, 40, 40, 120]


def test_a_name_that_suggests_a_flag_is_counted_whatever_it_holds(run, chat):
    fields = {"mask": "Assistant", "train_on_turns": [3], "loss_on": "last", "exclude": True, "desirable": False}
    corpus = run([{"messages": [user("q"), reply("a", skip=True)], "roles_to_train": [], **fields}], **chat)
    assert shown(corpus) == ["<u>q<end><a>«a<end>»"] and counts(run, *map(repr, [*fields, "skip"]), "") == [1] * 6 + [6]


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_null_does_not_hide_another_spelling(run, tmp_path, kind):
    labels = [-100, -100, 13, 7, 7]
    records = [{"input_ids": IDS, "Labels": a, "labels": b} for a, b in [(labels, None), (None, labels)]]
    assert run(written(tmp_path, records, kind)).loss_mask(0, 10).tolist() == [0, 0, 1, 1, 1] * 2
    assert not run.manifest.altered


def test_what_may_be_padding_stays_and_is_counted(run):
    for fields, expected, n in [
        ({"cu_seqlens": [0, 3, 5, -1], "position_ids": [0, 1, 2, 0, 1]}, [[11, 12, 13], [7, 7]], 1),
        ({"labels": [-100, 12, 13, -100, 7], "position_ids": [0, 1, 2, 0, 1]}, [[11, 12, 13], [7, 7]], 1),
        ({"input_ids": [5, 6, 0, 0, 7, 8], "position_ids": [0, 1, 0, 0, 0, 1]}, [[5, 6], [0], [0], [7, 8]], 2),
    ]:
        assert documents(run([{"input_ids": IDS} | fields])) == expected and counts(run, "only one id", "") == [n, n]
    run([{"input_ids": IDS, "seq_idx": [0, 0, 0, 1, 1], "length": [3, 2]}, {"input_ids": IDS, "length": 5}])
    assert counts(run, "'seq_idx'", "'length'") == [1, 1]
    with refuses(ValueError, "float64. Convert it to integers"):
        run([{"input_ids": [1], "labels": [1.0]}])

"""Records that are packed by `position_ids` give their documents back, however they were padded."""

import itertools
from collections import Counter

import pytest

from fastloader.corpus.tokenized import documents_in

PAD = 99
LEFT = {"none": [], "zeros": [0, 0], "one zero": [0], "ones": [1, 1, 1], "own": [0, 1], "-1": [-1, -1]}
RIGHT = LEFT | {"repeat": [2, 2], "continue": [3, 4]}
LEFT["rising"] = [-3, -2, -1]
PACKS = [[[5, 6, 7]], [[5, 6], [7, 8, 9]], [[5, 6], [4], [3], [7, 8, 9]], [[PAD, 6], [7, 8, PAD]]]


def record(documents, left, right, fields):
    real = [0] * len(left) + [1] * sum(map(len, documents)) + [0] * len(right)
    ids = [PAD] * len(left) + [*itertools.chain(*documents)] + [PAD] * len(right)
    masks = {"attention_mask": real, "labels": [i if own else -100 for i, own in zip(ids, real, strict=True)]}
    positions = [*left, *(i for document in documents for i in range(len(document))), *right]
    return {"input_ids": ids, "position_ids": positions} | {name: masks[name] for name in fields}


def unpacked(record):
    found = documents_in(record, altered := Counter())
    return [ids.tolist() for ids, _ in found if len(ids)], sum(n for what, n in altered.items() if "removed" in what)


@pytest.mark.parametrize("fields", [(), ("labels",), ("attention_mask",), ("attention_mask", "labels")])
def test_padding_is_removed_and_counted(fields):
    for documents, left, (kind, right) in itertools.product(PACKS, LEFT.values(), RIGHT.items()):
        expected, n_padding = documents, 0 if "attention_mask" in fields else len(left) + len(right)
        if kind == "continue" and n_padding:  # nothing shows where the document ends
            expected, n_padding = [*documents[:-1], documents[-1] + [PAD] * 2], len(left)
        assert unpacked(record(documents, left, right, fields)) == (expected, n_padding)


def test_a_document_of_one_token_at_an_end_stays_if_anything_shows_it_to_be_real():
    documents = [[4], [5, 6], [7]]
    for left, right, fields in ([], [], ["labels"]), ([], [0], ["attention_mask"]), ([1, 1], [0, 0], []):
        assert unpacked(record(documents, left, right, fields))[0] == documents
    assert unpacked(record(documents, [], [], [])) == ([[5, 6]], 2)


def test_positions_that_show_no_padding(run):
    for positions in [0] * 4, [1] * 4, [7, 8, 9, 10], [[0, 1, 2, 3]] * 3, None:
        assert unpacked({"input_ids": [5, 6, 7, 7], "position_ids": positions}) == ([[5, 6, 7, 7]], 0)
    corpus = run([record([], [0, 0, 0], [], []), record([[5, 6]], [], [1], [])])
    assert corpus.tokens(0, corpus.n_tokens).tolist() == [5, 6] and run.manifest.skipped == {"blank": 1}
    assert list(run.manifest.altered.values()) == [4]

import dataclasses
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import fastloader as fl
import reference
from helpers import Remote, assert_resumes, assert_same, counting, documents_of, epoch, refuses, take

SIZES = [(i * i * 7 + i) % 19 for i in range(39)]  # the first and the last document are empty


@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=12).filter(sum),
    st.integers(1, 10),
    st.sampled_from(["drop", "truncate", "truncate_start"]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.integers(0, 10**9),
)
def test_rows_are_the_documents_and_all_are_counted(sizes, seq_len, overflow, flags, number):
    (shift, left, masked), mask = flags, np.random.default_rng(number).random(sum(sizes)) < 0.5
    corpus = documents_of(sizes, mask if masked else None)
    whole = [corpus.document(i).tolist()[: -1 if shift else None] for i in range(len(sizes))]
    kept = [i for i, ids in enumerate(whole) if len(ids) <= seq_len or overflow != "drop"]
    options = {"shift": shift, "side": "left" if left else "right", "overflow": overflow, "pad_id": -1, "seed": 5}
    if not kept:
        with refuses(ValueError, "leaves none", f"at least {min(map(len, whole))}"):
            fl.Padded(corpus, seq_len, **options)
        return
    sampler, n = fl.Padded(corpus, seq_len, **options), len(kept)
    order = [kept[reference.permute(i, n, reference.key_of(5, number))] for i in range(n)]
    cut = [ids[-seq_len:] if overflow == "truncate_start" else ids[:seq_len] for ids in whole]
    rows, lengths = epoch(sampler, number), [len(cut[i]) for i in order]
    for row, i in enumerate(order):
        padding = [-1] * (seq_len - len(cut[i]))
        assert rows["inputs" if shift else "tokens"][row].tolist() == (padding + cut[i] if left else cut[i] + padding)
        assert [span.document for span in sampler.spans(number * n + row)] == [i]
    assert rows["length"].tolist() == sampler.lengths(number * n + np.arange(n)).tolist() == lengths
    assert sampler.__traits__().examples.slots(np.arange(n)).tolist() == [len(cut[i]) for i in kept]
    assert [sampler.find(i, epoch=number) for i in range(len(sizes))] == [
        [number * n + order.index(i)] if i in kept else [] for i in range(len(sizes))
    ]
    assert sampler.learned_per_epoch() == rows["loss_mask"].sum()
    truncated, fill = sum(cut[i] != whole[i] for i in kept), sum(lengths) / (n * seq_len)
    assert dataclasses.astuple(sampler.stats) == (len(sizes), n, len(sizes) - n, truncated, lengths.count(0), fill)


def test_only_shifted_rows_reach_the_next_separator():
    corpus = fl.Corpus.from_arrays([9, 1, 2, 9, 9, 3], bos_id=9)
    assert epoch(fl.Padded(corpus, 3, shuffle=False))["targets"].tolist() == [[1, 2, 9], [9, 0, 0], [3, 0, 0]]
    tokens = epoch(fl.Padded(corpus, 3, shuffle=False, shift=False))["tokens"]
    assert tokens.tolist() == [[9, 1, 2], [9, 0, 0], [9, 3, 0]]


def test_what_cannot_work_is_refused():
    corpus = documents_of([5, 9, 2, 7])
    with refuses(ValueError, "Document 1", "8 slots", "2 of 4", "seq_len to 8", "'truncate_start'"):
        fl.Padded(corpus, 4)
    with refuses(ValueError, "Padded", "eos_id="):
        fl.Padded(counting(9), 8)
    for options in {"side": "both"}, {"overflow": "split"}, {"shuffle": fl.BlockShuffle()}, {"shift": 0}:
        with refuses((TypeError, ValueError), *options):
            fl.Padded(corpus, 8, **options)
    for name in "side", "shuffle", "stats":
        with refuses(ValueError, "cannot take effect"):
            setattr(fl.Padded(corpus, 8), name, False)
    with refuses(ValueError, "Use fl.Padded with shift=False"):
        fl.Layout(fl.Padded(corpus, 8), "huggingface")
    left = fl.Padded(corpus, 8, side="left")
    bare = fl.Map(left, lambda rows, _: {"inputs": rows["inputs"]}, name="x", fields={"inputs": left.fields["inputs"]})
    with refuses(ValueError, "segment_ids"):
        fl.MarkPattern(bare, [0])


@pytest.mark.parametrize("shift", [True, False])
def test_usage_and_the_remainder_count_whole_documents(shift):
    corpus = documents_of(SIZES)
    sampler = fl.Exclude(fl.Padded(corpus, 8, shift=shift, overflow="truncate_start"), range(10), from_row=4)
    loader = fl.Loader(sampler, 4, epochs=1, output="numpy")
    documents = np.array([spans[0].document if spans else -1 for step in range(10) for spans in loader.explain(step)])
    blank = (documents < 0) | (documents < 10) & (np.arange(40) >= 4)
    lengths = np.where(blank, 0, np.clip(np.array(SIZES)[documents] - shift, 0, 8))
    assert_same(np.concatenate([batch["length"] for batch in loader]), lengths)
    assert loader.usage(10)[None] == (39, np.clip(np.array(SIZES) - 1, 0, 7 + shift).sum(), 1)
    rest, wanted = loader.remaining(3), [i for i in sorted(documents[12:39]) if i >= 10 or not SIZES[i]]
    assert_same([rest.document(i) for i in range(rest.n_documents)], [corpus.document(i) for i in wanted])
    assert "document 38, tokens 0:0" in "".join(loader.show(step) for step in range(10))


def test_buckets_mixtures_and_states(server):
    remote = Remote(server)
    fl.write_corpus(remote.folder, [range(i, i + 1 + size) for i, size in enumerate(SIZES)])

    def loader(corpus, **options):
        sources = {
            "a": fl.Padded(corpus, 8, **{"overflow": "truncate", "side": "left", **options}),
            "b": fl.Padded(corpus.select([3, 0]), 8, overflow="truncate_start"),
        }
        return fl.Loader(fl.Mix(sources, {"a": 3, "b": 1}), 4, stop_step=4, output="numpy")

    far, near = remote.both("train")
    assert_same(list(loader(far)), list(pickle.loads(pickle.dumps(loader(near)))))
    assert_resumes(lambda: loader(near), 2)
    take(batches := iter(loader(far)), 2)
    for options in {"overflow": "drop"}, {"seed": 1}, {"side": "right"}, {"shuffle": False}:
        with refuses(ValueError, "sources.a", *options):
            iter(loader(near, **options)).set_state(batches.get_state())


@pytest.mark.parametrize("kind", [fl.Padded, fl.Preferences])
def test_a_shortened_copy_keeps_its_rows_through_a_pickle(kind):
    sampler = kind(documents_of(SIZES[1:]), 14, overflow="drop")
    fields = {name: fl.Field((*f.shape[:-1], 7) if f.shape else (), f.dtype) for name, f in sampler.fields.items()}
    short = pickle.loads(pickle.dumps(sampler.__traits__().examples.shortened(7, fields)))
    assert_same(epoch(short, 1)["targets"], epoch(sampler, 1)["targets"][..., :7])


def test_preferences_in_order_and_their_fill():
    sampler = fl.Preferences(documents_of([3, 2, 9, 2, 5, 4]), 4, overflow="drop", shuffle=False)
    assert sampler.rows(range(4))["inputs"][:, 0, 0].tolist() == [0, 16, 0, 16]
    assert (sampler.find(5, epoch=1), sampler.stats.fill, sampler.shuffle) == ([3], 10 / 16, False)
    assert sampler.identity(0)["shuffle"] is False


@pytest.mark.parametrize("kind, name", [(fl.Preferences, "shuffle"), (fl.Packed, "align")])
def test_a_subclass_keeps_its_own_use_of_the_new_names(kind, name):
    class Mine(kind):
        def __init__(self, *args):
            super().__init__(*args)
            setattr(self, name, 0)
            self.fields = {**self.fields, "length": fl.Field((), np.int32)}

        def fill(self, row_numbers, out):
            out["length"][:] = -7
            super().fill(row_numbers, out)

    corpus = documents_of(SIZES[1:])
    assert_same(epoch(Mine(corpus, 20)), {**epoch(kind(corpus, 20)), "length": -7})


@pytest.mark.parametrize("trainer", [None, "huggingface"])
def test_compact_rows_expand_to_the_same_fields_when_the_sequence_is_sharded(trainer):
    options = {"shift": trainer is None, "overflow": "truncate", "pad_id": 3}
    sources = {side: fl.Padded(documents_of(SIZES), 18, side=side, **options) for side in ("left", "right")}
    sampler = fl.Exclude(fl.Mix(sources, {"left": 2, "right": 1}), {"left": range(0, 39, 3)})
    sampler = fl.Layout(sampler, trainer) if trainer else sampler
    sharding = NamedSharding(Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b")), PartitionSpec("a", "b"))
    plain, compact = (fl.Loader(sampler, 64, sharding=sharding, microbatches=2, compact=c) for c in (False, True))
    assert_same(fl.expand(compact.batch_at(0)), plain.batch_at(0))
    assert plain.batch_at(0).keys() & {"length", "attention_mask"} == {"attention_mask" if trainer else "length"}


def test_rows_that_lose_what_they_are_for_draw_a_warning(tmp_path, caplog):
    records = [{"prompt": "a long question", "completion": "b"}] * 9 + [{"prompt": "q", "completion": "b" * 20}]
    for name in "mask_prompt", "prompts":
        fl.prepare(records, tmp_path / name, tokenizer="bytes", val=0, test=0, **{name: True})
    masked, prompts = (fl.open_corpus(tmp_path / name) for name in ("mask_prompt", "prompts"))
    fl.Padded(masked, 8, overflow="truncate_start"), fl.Padded(prompts, 16, shift=False)
    assert not caplog.text
    rows = fl.Padded(masked, 8, overflow="truncate").rows(range(10))
    assert np.sum(~rows["loss_mask"].any(1)) == 9 and "9 have no target left" in caplog.text
    fl.Padded(prompts, 16)
    assert "pass shift=False" in caplog.text


def test_the_advice_for_labels_works(tmp_path):
    records = [{"text": "a", "y": label} for label in ("cat", None, "dog")]
    fl.prepare(records, tmp_path / "a", tokenizer="bytes", keep=["y"], val=0, test=0)
    corpus = fl.open_corpus(tmp_path / "a")
    with refuses(TypeError, "np.unique", "not None"):
        fl.Columns(fl.Padded(corpus, 4), ["y"])
    corpus = corpus.select([label is not None for label in corpus.column("y")])
    corpus = corpus.attach(
        {"n": np.unique(corpus.column("y"), return_inverse=True)[1].astype(np.int32)}, per="document"
    )
    assert fl.Columns(fl.Padded(corpus, 4, shuffle=False), ["n"]).rows([0, 1])["n"].tolist() == [0, 1]

    pairs = [{"prompt": "q", "chosen": "a", "rejected": "b"}] * 3
    fl.prepare(pairs, tmp_path / "b", tokenizer="bytes", mask_prompt=True, preferences=True, val=0, test=0)
    with refuses(ValueError, "np.repeat(values, 2"):
        fl.open_corpus(tmp_path / "b").attach({"margin": np.ones(3)}, per="document")

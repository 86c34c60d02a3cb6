"""Columns in rows. Tokens equal their position in the stored corpus, so a row's tokens say which entries it needs."""

import gc
import pickle
import weakref

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import fastloader as fl
from helpers import assert_same, epoch, prepare_bytes, refuses, take, through_json, write_jsonl

PAD = -5
LENGTHS = [5, 0, 1, 23, 2, 9, 8, 0, 17, 3, 12, 4, 30, 7, 2, 6]
OFFSETS = np.cumsum([0, *LENGTHS])
N = int(OFFSETS[-1])
POSITIONS = np.arange(N, dtype=np.int32)
STORED_DOCUMENT = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
TRIPLES = POSITIONS[:, None] * 3 + np.arange(3, dtype=np.int32)
NAMES = ["triple", "next", "stored", "_document"]


def plain(**options):
    return fl.Corpus.from_arrays(POSITIONS, OFFSETS, **options)


def attached(corpus):
    corpus = corpus.attach({"triple": TRIPLES}, per="input", fill=-7)
    corpus = corpus.attach({"next": POSITIONS.astype(np.float32)}, per="target", fill=np.nan)
    return corpus.attach({"stored": np.arange(len(LENGTHS), dtype=np.int16)}, per="document", fill=-2)


def check(rows):
    inputs, targets = (rows[name if name in rows else "tokens"] for name in ("inputs", "targets"))
    real = inputs != PAD
    assert real.any()
    np.testing.assert_array_equal(rows["triple"], np.where(real[..., None], TRIPLES[inputs], -7))
    np.testing.assert_array_equal(rows["next"], np.where(targets != PAD, targets, np.nan))
    if "tokens" in rows:  # the last token of a segment belongs with the pair that it ends
        is_last = np.diff(rows["segment_ids"], append=0) != 0
        inputs = np.where(is_last & real, np.roll(inputs, 1, 1), inputs)
        real = inputs != PAD
    np.testing.assert_array_equal(rows["stored"], np.where(real, STORED_DOCUMENT[inputs], -2))
    np.testing.assert_array_equal(rows["_document"] == -1, ~real)


def remainder(corpus):
    return fl.Loader(fl.Packed(corpus, 4), 3, output="numpy").remaining(4)


VIEWS = {
    "selection": lambda c: c.select([12, 3, 3, 1, 15, 0, 8]).select([6, 0, 1, 2, 3, 4]),
    "joined": lambda c: fl.concatenate([fl.concatenate([c.select([8, 5]), c]), c.split(0.5)[0]]).select(range(1, 22)),
    "remainder": lambda c: remainder(c.select([12, 3, 8, 10])),
}
SAMPLERS = [
    lambda c: fl.Packed(c, 8, pad_id=PAD),
    lambda c: fl.Packed(c, 8, pad_id=PAD, shift=False),
    lambda c: fl.Packed(c, 8, pad_id=PAD, align=4),
    lambda c: fl.Packed(c, 8, pad_id=PAD, shuffle=fl.BlockShuffle(block_tokens=16, width=2)),
    lambda c: fl.Windows(c, 7, pad=True, pad_id=PAD),
    lambda c: fl.Windows(c, 7, pad=True, pad_id=PAD, segments=True),
    lambda c: fl.Streams(c, 5, 2, pad_id=PAD),
]


@pytest.mark.parametrize(
    ("view", "bos"), [("joined", {}), ("joined", {"bos_id": 0}), ("selection", {}), ("remainder", {})]
)
def test_every_slot_has_its_own_entry(view, bos):
    view = VIEWS[view]
    corpus = view(attached(plain(**bos)))
    assert corpus.columns == NAMES[:3]
    for make in SAMPLERS:
        sampler, bare = make(corpus), make(view(plain(**bos)))
        check(rows := epoch(columns := fl.Columns(sampler, NAMES), 1))
        assert_same({name: rows[name] for name in bare.fields}, epoch(bare, 1))
        assert columns.identity(9) == bare.identity(9)
        for i, documents in enumerate(rows["_document"]):
            explained = [span.document for span in columns.spans(sampler.rows_per_epoch + i)]
            assert set(documents[documents >= 0]) <= set(explained)
        n = sampler.rows_per_epoch
        for excluded in (
            fl.Exclude(columns, [0, 2], from_row=n),
            fl.Columns(fl.Exclude(sampler, [0, 2], from_row=n), NAMES),
        ):
            check(both := excluded.rows(np.arange(2 * n)))
            assert np.isin(both["_document"][:n], [0, 2]).any() and not np.isin(both["_document"][n:], [0, 2]).any()
    assert_same(epoch(pickle.loads(pickle.dumps(columns)), 1), rows)


def test_a_column_attached_to_a_view_follows_that_view():
    view = plain().select([12, 0, 3])
    view = view.attach({"own": view.tokens(0, view.n_tokens)}, per="input", fill=PAD)
    view = view.attach({"w": [1.5, 2.5, 3.5]}, per="document").select([2, 0])
    rows = epoch(fl.Columns(fl.Packed(view, 8, pad_id=PAD), {"mine": "own"}))
    np.testing.assert_array_equal(rows["mine"], rows["inputs"])
    assert view.column("w").tolist() == [3.5, 1.5]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, ml_dtypes.bfloat16, np.complex64, ">i4", np.int64])
@pytest.mark.parametrize("shape", [(), (2, 33)])
def test_any_dtype_and_shape_from_memory_or_a_file(tmp_path, dtype, shape):
    values = np.random.default_rng(0).integers(0, 100, (N, *shape)).astype(dtype)
    np.save(path := tmp_path / "x.npy", values.astype(np.int32) if dtype == ">i4" else values)
    corpus = plain().attach({"file": path, "strided": values.repeat(2, 0)[::2]}, per="input", fill=1)
    corpus = corpus.attach({"whole": values[: len(LENGTHS)]}, per="document", fill=1)
    rows = epoch(fl.Columns(fl.Packed(corpus, 16, pad_id=PAD), corpus.columns))
    for name, index in [("file", POSITIONS), ("strided", POSITIONS), ("whole", STORED_DOCUMENT)]:
        expected = values[index[rows["inputs"]]]
        expected[rows["inputs"] == PAD] = 1
        assert rows[name].dtype.name == values.dtype.name
        np.testing.assert_array_equal(rows[name], expected)


def test_one_entry_for_each_segment_or_side():
    corpus = attached(plain())
    packed = fl.Exclude(fl.Packed(corpus, 16, max_segments=4, pad_id=PAD), [5])
    rows = epoch(fl.Columns(packed, ["stored", "_document", "next"], per_segment=True))
    assert rows["stored"].shape[1:] == (4,) and rows["next"].shape[1:] == (16,)
    for row, segments, stored in zip(rows["inputs"], rows["segment_ids"], rows["stored"], strict=True):
        firsts = [row[segments == number][:1].tolist() for number in range(1, 5)]
        assert stored.tolist() == [-2 if first in ([], [PAD]) else STORED_DOCUMENT[first[0]] for first in firsts]

    pairs = fl.Exclude(fl.Preferences(corpus.select([0, 3, 5, 6, 8, 9]), 32, pad_id=PAD), [2])
    rows = epoch(fl.Columns(pairs, NAMES))
    assert sorted(rows["_document"].tolist()) == [[-1, -1], [0, 1], [4, 5]]
    assert sorted(rows["stored"].tolist()) == [[-2, -2], [0, 3], [8, 9]]
    np.testing.assert_array_equal(rows["next"], np.where(rows["targets"] != PAD, rows["targets"], np.nan))


def mixture(wrap=lambda sampler: sampler):
    corpus = attached(plain())
    epochs = fl.PerEpoch(lambda e: fl.Packed(corpus, 8, seed=e, pad_id=PAD))
    inner = fl.Mix({"b": wrap(epochs), "c": wrap(fl.Packed(corpus.select([8, 3]), 8, pad_id=PAD))}, {"b": 1, "c": 1})
    return fl.Mix({"a": wrap(fl.Packed(corpus, 8, seed=3, pad_id=PAD)), "in": inner}, {"a": 1, "in": 2})


def test_around_or_inside_mixtures_and_layouts():
    check(rows := fl.Columns(mixture(), NAMES).rows(range(90)))
    assert_same(mixture(lambda sampler: fl.Columns(sampler, NAMES)).rows(range(90)), rows)
    assert_same(fl.Columns(fl.Columns(mixture(), NAMES[:2]), NAMES[2:]).rows(range(90)), rows)
    check(fl.Columns(fl.MarkPattern(mixture(), [1]), NAMES).rows(range(90)))
    laid_out = fl.Columns(fl.Layout(mixture(), "maxtext"), NAMES).rows(range(90))
    assert_same(fl.Layout(fl.Columns(mixture(), NAMES), "maxtext").rows(range(90)), laid_out)
    check(laid_out)


def test_defaults_serve_the_sources_that_lack_a_column():
    whole = fl.Packed(plain().attach({"w": np.full(len(LENGTHS), 2)}, per="document"), 8)
    half = fl.Packed(plain().attach({"w": np.full(len(LENGTHS), 0.5)}, per="document"), 8)
    mix = fl.Mix({"whole": whole, "none": fl.Packed(plain(), 8), "half": half}, {"whole": 1, "none": 1, "half": 1})
    with refuses(ValueError, "source 'none'", "defaults={'w': value}"):
        fl.Columns(mix, ["w"])
    rows = fl.Columns(mix, {"weight": "w"}, defaults={"w": 1}).rows(range(30))
    np.testing.assert_array_equal(rows["weight"], np.array([2, 1, 0.5])[rows["source"], None] * rows["loss_mask"])


def test_kept_columns(tmp_path):
    records = [
        {
            "text": "abc",
            "w": 0.5,
            "ok": True,
            "soft": [0.25, 0.75],
            "topic": "x",
            "id": 1 << 40,
            "ragged": [1],
            "n": None,
        },
        {
            "text": "defgh",
            "w": None,
            "ok": None,
            "soft": [1, 0],
            "topic": "y",
            "id": 2,
            "ragged": [1, 2],
            "n": 123456789,
        },
    ]
    keep = list(records[0])[1:]
    prepare_bytes(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out", keep=keep, val=0, test=0)
    corpus = fl.open_corpus(tmp_path / "out" / "train")
    assert corpus.columns == keep
    packed = fl.Packed(corpus, 10)
    rows = epoch(fl.Columns(packed, ["w", "ok", "soft"], defaults={"w": 3, "ok": False}))
    assert rows["w"].tolist() == [[3] * 5 + [0.5] * 3 + [0] * 2]
    assert rows["ok"].tolist() == [[False] * 5 + [True] * 3 + [False] * 2]
    assert rows["soft"].tolist() == [[[1, 0]] * 5 + [[0.25, 0.75]] * 3 + [[0, 0]] * 2]
    numbers = fl.Loader(fl.Columns(fl.Padded(corpus, 8, shuffle=False), ["n", "_line"], defaults={"n": -1}), 2)
    assert (numbers.batch_at(0)["n"].tolist(), numbers.batch_at(0)["_line"].tolist()) == ([-1, 123456789], [1, 2])
    assert corpus.attach({"again": corpus.column("soft")}, per="document").column("again").shape == (2, 2)
    for name, words in [("w", "null in 1 documents"), ("topic", "holds text"), ("ragged", "numbers of one shape")]:
        with refuses((ValueError, TypeError), repr(name), words):
            fl.Columns(packed, [name])
    with refuses(ValueError, "'id'", 1 << 40, "int32"):
        fl.Loader(fl.Columns(packed, ["id"]), 1).batch_at(0)
    mixed = fl.Packed(fl.concatenate([corpus, fl.Corpus.from_arrays([1, 2], [0, 2])]), 10)
    with refuses(ValueError, "Only some parts", "'id'"):
        fl.Columns(fl.Mix({"a": packed, "b": mixed}, {"a": 1, "b": 1}), ["id"], defaults={"id": 0})


@pytest.mark.parametrize("compact", [False, True])
def test_columns_are_sharded_and_fill_a_last_batch(compact):
    sampler = fl.Columns(fl.Packed(attached(plain()), 8, pad_id=PAD, max_segments=3), NAMES)
    sampler = fl.Columns(sampler, {"by_segment": "stored"}, per_segment=True)
    mesh = jax.make_mesh((2, 2), ("data", "seq"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    options = {"epochs": 1, "microbatches": 2, "balance": True}
    loader = fl.Loader(sampler, 12, sharding=NamedSharding(mesh, P("data", "seq")), compact=compact, **options)
    for step, batch in enumerate(map(fl.expand, loader)):
        assert batch["triple"].sharding.spec == P(None, "data", "seq", None)
        assert batch["by_segment"].sharding.spec == P(None, "data")
        flat = {name: np.asarray(array).swapaxes(0, 1).reshape(12, *array.shape[2:]) for name, array in batch.items()}
        numbers, valid = loader.row_numbers(step), flat.pop("valid")
        assert_same({name: array[valid] for name, array in flat.items()}, sampler.rows(numbers[valid]))
    assert not valid.all() and (flat["triple"][~valid] == -7).all() and (flat["_document"][~valid] == -1).all()
    assert np.isnan(flat["next"][~valid]).all()
    assert jax.tree.structure(loader.spec()) == jax.tree.structure(loader.batch_at(0))


def test_compact_rows_carry_the_columns_of_each_source():
    sampler = fl.Layout(mixture(lambda inner: fl.Columns(inner, NAMES)), "maxtext")
    assert_same(fl.expand(fl.Loader(sampler, 40, compact=True).batch_at(1)), fl.Loader(sampler, 40).batch_at(1))


def test_a_state_accepts_another_set_of_columns_but_not_other_values(tmp_path):
    def batches(values, names=("w",), per="input"):
        corpus = plain() if values is None else plain().attach({"w": values, "v": TRIPLES}, per=per)
        view = fl.concatenate([corpus.select([3, 8, 12]).select([2, 0]), corpus])
        mix = fl.Mix({"a": fl.Packed(view, 8), "b": fl.PerEpoch(lambda e: fl.Packed(corpus, 8))}, {"a": 1, "b": 1})
        return iter(fl.Loader(fl.Columns(mix, names) if names else mix, 4, output="numpy", prefetch=0))

    def state_of(iterator):
        take(iterator, 3)
        return through_json(iterator.get_state())

    values = np.zeros((N, 300), np.float32)
    np.save(tmp_path / "w.npy", values)
    state = state_of(batches(values))
    for same in batches(None, ()), batches(values, ["v"]), batches(tmp_path / "w.npy", ["w", "v"]):
        same.set_state(state)
        batches(values).set_state(state_of(same))
    edited = values.copy()
    edited[OFFSETS[12] + 2, 7] = 1
    for other in batches(edited), batches(values, per="target"), batches(values, {"w": "v"}):
        with refuses(ValueError, "sources.a.columns.w has other values"):
            other.set_state(state)


def test_a_file_that_is_rewritten_in_place_is_noticed(tmp_path):
    np.save(path := tmp_path / "w.npy", POSITIONS)
    batches = iter(fl.Loader(fl.Columns(fl.Packed(plain().attach({"w": path}, per="input"), 8), "w"), 2, prefetch=0))
    next(batches)
    with path.open("ab") as file:
        file.write(b"more")
    with refuses(OSError, "w.npy", "changed in place"):
        batches.get_state()


def test_the_columns_of_past_epochs_are_freed():
    arrays = []

    def make(e):
        arrays.append(weakref.ref(values := POSITIONS + e))
        return fl.Packed(plain().attach({"w": values}, per="input").select([3, 8]), 64)

    sampler = fl.Columns(fl.PerEpoch(make), ["w"])
    for e in range(10):
        rows = sampler.rows([e])
        np.testing.assert_array_equal(rows["w"], (rows["inputs"] + e) * rows["loss_mask"])
    gc.collect()
    assert sum(array() is not None for array in arrays) <= 4


class Moving(fl.Wrapper):
    def fill(self, row_numbers, out):
        super().fill(row_numbers, out)
        out["inputs"][:] = out["inputs"][:, ::-1]


def test_refusals(tmp_path):
    corpus, packed, ones = plain(), fl.Packed(attached(plain()), 8), np.ones(len(LENGTHS), np.uint8)
    np.save(cut := tmp_path / "cut.npy", POSITIONS)
    cut.write_bytes(cut.read_bytes()[:-4])
    POSITIONS.tofile(tmp_path / "raw.bin")
    np.save(tmp_path / "fortran.npy", np.asfortranarray(TRIPLES))
    other = corpus.attach({"triple": TRIPLES}, per="target")
    huge = fl.Packed(corpus.attach({"x": ones * 1e300}, per="document"), 8)
    whole = fl.Packed(corpus.attach({"x": np.full(16, 123456789)}, per="document"), 8)
    np.save(tmp_path / "float8.npy", ones.astype(ml_dtypes.float8_e5m2))
    pairs = fl.Preferences(attached(corpus).select([0, 3]), 32)
    for call, *words in [
        (lambda: corpus.attach({"w": ones[1:]}, per="document"), "'w'", "(15,)", "16 documents"),
        (lambda: corpus.attach({"w": POSITIONS}, per="document"), "per='input'"),
        (lambda: corpus.attach({"w": POSITIONS[1:]}, per="target"), f"{N} tokens", "last token"),
        (lambda: corpus.attach({"w": ["a"] * 16}, per="document"), "holds text", "np.unique"),
        (lambda: corpus.attach({"w": [[1], [1, 2]]}, per="input"), "np.concatenate"),
        (lambda: corpus.attach({"w": [1, None] * 8}, per="document"), "Replace the nulls"),
        (lambda: corpus.attach({"w": ones.astype(np.longdouble)}, per="document"), "astype"),
        (lambda: corpus.attach({"w": np.ones((16, 0))}, per="document"), "entries are empty"),
        (lambda: corpus.attach({"w": tmp_path / "float8.npy"}, per="document"), "float8.npy", "memory map"),
        (lambda: fl.Columns(fl.Mix({"a": huge, "b": whole}, {"b": 1}), ["x"]).rows([0]), 123456789, "rounded"),
        (lambda: corpus.attach({"w": ones}), "per", "'document'"),
        (lambda: corpus.attach({"w": ones}, per="document", fill=-1), "fill is -1", "uint8"),
        (lambda: corpus.attach({"w": ones}, per="document", fill="a"), "fill is 'a'"),
        (lambda: corpus.attach({"_w": ones}, per="document"), "'_w'"),
        (lambda: corpus.attach(ones, per="document"), "{name: array"),
        (lambda: corpus.attach({"w": cut}, per="input"), "cut.npy", "header promises"),
        (lambda: corpus.attach({"w": tmp_path / "raw.bin"}, per="input"), "raw.bin", "np.memmap"),
        (lambda: corpus.attach({"w": tmp_path / "fortran.npy"}, per="input"), "Fortran"),
        (lambda: other.attach({"triple": TRIPLES}, per="input"), "already has a column 'triple'"),
        (lambda: other.column("triple"), "fl.Columns"),
        (lambda: fl.Columns(packed, ["nxt"]), "no column 'nxt'", "'next'"),
        (lambda: fl.Columns(packed, {"targets": "next"}), "already a field", "{'my_targets': 'next'}"),
        (lambda: fl.Columns(fl.Windows(other, 4), {"loss_mask": "triple"}), "standard field"),
        (lambda: fl.Columns(packed, []), "list of names"),
        (lambda: fl.Columns(packed, ["next"], defaults={"nxt": 0}), "'nxt'"),
        (lambda: fl.Columns(packed, ["stored"], per_segment=True), "max_segments"),
        (lambda: fl.Columns(fl.Map(packed, lambda rows, keys: rows, name="m"), NAMES), "Map 'm'", "inside"),
        (lambda: fl.Columns(Moving(packed), NAMES), "Moving"),
        (lambda: fl.Layout(fl.Columns(pairs, ["next"]), "tunix"), "'next'", "moves tokens"),
        (lambda: fl.Columns(fl.Packed(fl.concatenate([other, corpus]), 8), ["triple"]), "not attached", "every part"),
        (
            lambda: fl.Columns(fl.Mix({"a": packed, "b": fl.Packed(other, 8)}, {"a": 1}), ["triple"]),
            "per target",
            "'b'",
        ),
        (lambda: fl.Loader(fl.Columns(huge, ["x"]), 2).batch_at(0), "'x'", "1e+300", "float32"),
    ]:
        with refuses((ValueError, TypeError), *words):
            call()


def test_a_subclass_keeps_its_own_members():
    class Mine(fl.Corpus):
        n_tokens, dtype, doc_len, columns = 12, np.int32, 4, "mine"

        def tokens(self, start, stop):
            return np.arange(start, stop)

    view = Mine().attach({"w": [4, 5, 6]}, per="document")
    assert (Mine().columns, view.columns) == ("mine", ["w"])
    rows = epoch(fl.Columns(fl.Windows(view, 5), ["w"]))
    np.testing.assert_array_equal(rows["w"], rows["inputs"] // 4 + 4)


@pytest.mark.slow
def test_a_torch_column_comes_back_as_it_was():
    torch = pytest.importorskip("torch")
    values = torch.arange(2.0 * N, requires_grad=True).reshape(2, N).T.to(torch.bfloat16)
    rows = fl.Columns(fl.Windows(plain().attach({"x": values}, per="input"), 8), ["x"])
    batch = fl.Loader(rows, 4, output="torch").batch_at(0)
    assert batch["x"].dtype == torch.bfloat16 and torch.equal(batch["x"], values[batch["inputs"]])

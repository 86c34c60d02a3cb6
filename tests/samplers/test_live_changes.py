"""Things that change under a reader: attributes, threads, forks, and JAX's thread-local settings."""

import copy
import dataclasses
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fastloader as fl
from helpers import DATA, assert_same, counting, documents_of, epoch, refuses, run_python, take, write_track

DEVICES = np.array(jax.devices("cpu"))
MESH = Mesh(DEVICES.reshape(4, 2), ("data", "seq"))
TEXT = DATA / "wikipedia-512.txt"


def windows(**options):
    return fl.Windows(counting(999), 8, **options)


def test_an_assignment_that_cannot_take_effect_is_refused(tmp_path):
    corpus, chunks = documents_of([9, 30, 5] * 4), fl.TextChunks(TEXT)
    write_track(tmp_path, "a", 300)
    wide = {"inputs": fl.Field((4096,), np.int32)}
    common = {"seq_len": 4096, "corpus": counting(9), "fields": wide}
    for instance, settings in [
        (windows(), {**common, "pad": True, "segments": True, "rows_per_epoch": 999, "shuffle": fl.BlockShuffle()}),
        (fl.Loader(windows(shuffle=fl.BlockShuffle()), 4).sampler, {"shuffle": True, "seed": 5}),
        (fl.RandomWindows(corpus, 40), {**common, "within_documents": True}),
        (fl.Packed(corpus, 8), {**common, "overflow": "drop", "max_segments": 1, "rows_per_epoch": 999}),
        (fl.Packed(corpus, 8, shuffle=fl.BlockShuffle()), {"seed": 5, "pad_id": 1}),
        (packed := fl.Packed(corpus, 8), {"fields": {n: f for n, f in packed.fields.items() if n != "loss_mask"}}),
        (fl.Streams(corpus, 8, 2), {**common, "lanes": 4, "stream_len": 999}),
        (fl.LatentWindows(tmp_path), {"pool": "bounds", "timeline": fl.Timeline(window_frames=64), "tracks": ()}),
        (fl.Mix({"a": windows()}, {"a": 1}), {"weights": {"a": 2}, "names": ("b",), "fields": wide}),
        (fl.PerEpoch(lambda epoch: windows()), {"rows_per_epoch": 5, "make_sampler": None}),
        (fl.MarkPattern(windows(), [1]), {"sampler": fl.Windows(corpus, 9), "fields": wide}),
        (fl.Loader(windows(), 4), {"sampler": windows(seed=1), "batch_size": 8, "start_step": 5}),
        (chunks, {"loop": True, "shards": []}),
        (fl.PacketBatches(chunks, 4), {"batch_size": 8}),
        (fl.pack_stream([[1, 2]], 8, 2), {"seq_len": 16}),
        (corpus, {"n_tokens": 9, "dtype": np.uint8, "has_loss_mask": True, "eos_id": 5, "doc_len": 2}),
        (documents_of([4, 4]), {"doc_len": 2, "n_tokens": 4}),
        (counting(8).split(0.5)[0], {"eos_id": 2}),
        (windows().corpus, {"n_tokens": 9}),
    ]:
        for name, value in settings.items():
            before = getattr(instance, name, None)
            with refuses(ValueError, f"Setting {name} to", "cannot take effect"):
                setattr(instance, name, value)
            assert getattr(instance, name, None) is before or getattr(instance, name) == before
    with pytest.raises(dataclasses.FrozenInstanceError):
        fl.BlockShuffle().width = 2


@pytest.mark.parametrize(
    "kind, options, name, value",
    [
        (fl.Windows, {}, "seed", 5),
        (fl.Windows, {}, "shuffle", False),
        (fl.Windows, {"pad": True}, "pad_id", 7),
        (fl.RandomWindows, {}, "within_documents", True),
        (fl.Packed, {}, "seed", 5),
        (fl.Streams, {"lanes": 2}, "reset_at_documents", True),
    ],
)
def test_a_setting_may_change_until_the_first_row(kind, options, name, value):
    corpus = documents_of([9, 30, 5] * 4)
    used, fresh, expected = (kind(corpus, 8, **options, **more) for more in ({}, {}, {name: value}))
    epoch(used)
    with refuses(ValueError, name, f"Make a new {kind.__name__}"):
        setattr(used, name, value)
    setattr(used, name, getattr(used, name))
    for sampler in fresh, copy.copy(used):
        setattr(sampler, name, value)
        assert_same(epoch(sampler), epoch(expected))
        assert sampler.identity(9) == expected.identity(9)


def test_a_shorter_epoch_takes_effect_and_is_in_the_state():
    sampler = fl.RandomWindows(counting(999), 8)
    sampler.rows_per_epoch = 8
    loader = fl.Loader(sampler, 4, epochs=1)
    assert len(list(loader)) == 2
    with refuses(ValueError, "rows_per_epoch was 8"):
        iter(fl.Loader(fl.RandomWindows(counting(999), 8), 4)).set_state(iter(loader).get_state())


def test_assignments_to_a_corpus_that_take_effect_and_survive_pickling(tmp_path):
    (np.arange(100, dtype=np.uint16) % 10).tofile(path := tmp_path / "a.bin")
    for name, value, n_documents in ("eos_id", 9, 10), ("bos_id", 5, 11), ("doc_len", 25, 4), ("n_tokens", 40, None):
        corpus = fl.open_corpus(path)
        setattr(corpus, name, value)
        for own in corpus, pickle.loads(pickle.dumps(corpus)):
            assert (getattr(own, name), own.n_documents) == (value, n_documents)
    assert len(epoch(fl.Windows(corpus, 3))["inputs"]) == 13
    with refuses(ValueError, "doc_len=7"):
        fl.open_corpus(path).doc_len = 7
    masked = documents_of([5, 6], np.arange(11) > 7)
    masked.has_loss_mask = False
    assert_same(epoch(fl.Packed(masked, 8)), epoch(fl.Packed(documents_of([5, 6]), 8)))


def test_subclasses_keep_their_own_attributes():
    class Weighted(fl.Windows):
        def __init__(self, corpus, seq_len):
            self.seq_len = self.shuffle = None
            super().__init__(corpus, seq_len)
            self.corpus, self.seq_len, self.weight = corpus, seq_len, 1
            self.fields = {**self.fields, "weight": fl.Field((), np.float32)}

        def fill(self, row_numbers, out):
            super().fill(row_numbers, out)
            out["weight"][:] = self.weight

    class Named(fl.Loader):
        def __init__(self, sampler, batch_size):
            super().__init__(sampler, batch_size)
            self.batch_size = batch_size

    loader = Named(sampler := Weighted(counting(99), 8), 2)
    loader.batch_at(0)
    sampler.weight, loader.note = 2, "mine"
    assert loader.batch_at(0)["weight"].tolist() == [2, 2]
    with refuses(ValueError, "seq_len", "Weighted"):
        sampler.seq_len = 4096


def shared():
    chunks = fl.TextChunks(DATA / "v1" / "text.jsonl", chunk_bytes=5)
    packed = fl.pack_stream([np.arange(i, i + 9) for i in range(300)], 8, 1, min_samples=3)
    return {
        "Loader": fl.Loader(windows(), 1, stop_step=3000, output="numpy"),
        "Loader without workers": fl.Loader(windows(), 1, stop_step=300, output="numpy", prefetch=0),
        "TextChunks": chunks,
        "PacketPairs": fl.PacketPairs(chunks, fl.SpanAtomizer()),
        "PacketBatches": fl.PacketBatches(chunks, 1),
        "pack_stream": packed,
        "to_device": fl.to_device(packed),
    }


@pytest.mark.parametrize("name", shared())
def test_four_threads_get_each_item_once(name):
    def drain(items):
        return [repr([np.asarray(a).tolist() for a in x.values()] if isinstance(x, dict) else x) for x in items]

    alone = iter(shared()[name])
    expected, items, interval = drain(alone), iter(shared()[name]), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = [item for share in pool.map(drain, [items] * 4) for item in share]
    finally:
        sys.setswitchinterval(interval)
    assert sorted(found) == sorted(expected) and items.get_state() == alone.get_state()


@pytest.mark.parametrize("how", ["close", "drop", "restore and close", "to_device"])
def test_a_closed_iterator_reads_nothing(how):
    reading, finish, events = threading.Event(), threading.Event(), []

    def transform(batch, rows):
        if rows[0]:
            reading.set()
            finish.wait()
            events.append("read")
        return batch

    loader = fl.Loader(windows(), 4, output="numpy", transform=transform, workers=2, prefetch=20)
    batches = iter(fl.to_device(loader) if how == "to_device" else loader)
    next(batches)
    reading.wait()
    threading.Timer(0.05, finish.set).start()
    if how == "restore and close":
        batches.set_state(batches.get_state())
    if how == "drop":
        del batches
    else:
        batches.close()
    assert finish.is_set() and events in (["read"], ["read"] * 2)


def test_closing_interrupts_a_next_on_another_thread():
    entered, finish = threading.Event(), threading.Event()
    batches = iter(fl.Loader(windows(), 4, transform=lambda batch, rows: (entered.set(), finish.wait(), batch)[2]))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, batches)
        entered.wait()
        closing = threading.Thread(target=batches.close)
        closing.start()
        while batches._gate.is_open:
            pass
        finish.set()
        closing.join()
        with refuses(ValueError, "closed"):
            waiting.result()


def test_an_iterator_in_a_forked_child_works_or_is_refused():
    code = """
        import os, signal, sys, numpy as np, fastloader as fl
        sampler, text = fl.Windows(fl.Corpus.from_arrays(np.arange(999)), 8), sys.argv[1]
        chunks, documents = fl.TextChunks(text, chunk_bytes=9), fl.TokenizedDocuments(text, tokenizer="bytes")
        loader, direct = (fl.Loader(sampler, 2, output="numpy", prefetch=n) for n in (None, 0))
        refused = [iter(own) for own in (loader, chunks, documents)]
        working = [iter(own) for own in (direct, fl.TextChunks(text, chunk_bytes=9, prefetch=False))]
        for items in refused + working:
            next(items)
        working += [iter(loader), iter(chunks)]
        if (child := os.fork()) == 0:
            signal.alarm(60)
            for items in refused * 2:
                try:
                    next(items)
                except fl.FastloaderError as error:
                    print("fork" in str(error), end=" ")
            for items in refused:
                items.close()
        else:
            assert os.waitpid(child, 0)[1] == 0
        print([hash(repr(next(items))) for items in working], flush=True)
        os._exit(0)
    """
    child, parent = run_python(code, DATA / "v1" / "text.jsonl").splitlines()
    assert child == "True " * 6 + parent


SETTINGS = {
    "x64": lambda: jax.enable_x64(True),
    "no x64": lambda: jax.enable_x64(False),
    "guard": lambda: jax.transfer_guard("disallow"),
    "strict guard": lambda: jax.transfer_guard("disallow_explicit"),
    "device": lambda: jax.default_device(DEVICES[3]),
    "mesh": lambda: jax.set_mesh(MESH),
    "explicit mesh": lambda: jax.set_mesh(jax.make_mesh((4,), ("x",), devices=DEVICES[:4])),
}
SHARDINGS = [
    None,
    DEVICES[2],
    NamedSharding(MESH, P("data", "seq")),
    NamedSharding(MESH, P("data"), memory_kind="pinned_host"),
    jax.device_put(0, DEVICES[1]).sharding.with_memory_kind("pinned_host"),
]


def facts(batch):
    return [
        (
            jax.typeof(a),
            a.sharding,
            a.committed,
            [(s.device, s.data.sharding, np.asarray(s.data).tolist()) for s in a.addressable_shards],
        )
        for a in batch.values()
    ]


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("route", ["direct", "public"])
def test_placement_equals_device_put_under_any_later_setting(setting, x64, route, monkeypatch):
    monkeypatch.setenv("FASTLOADER_PLACEMENT", route)

    def transform(batch, rows):
        return {"inputs": batch["inputs"], "large": np.full(len(rows), 2**40 if x64 else 7), "real": rows / 3}

    host = fl.Loader(windows(), 4, output="numpy", transform=transform).batch_at(0)
    for sharding in SHARDINGS:
        with jax.enable_x64(x64):
            cold, warm = (fl.Loader(windows(), 4, sharding=sharding, transform=transform, stop_step=1) for _ in "ab")
            targets = {name: sharding and spec.sharding for name, spec in warm.spec().items()}
            expected = facts({name: jax.device_put(host[name], targets[name]) for name in host})
            warm.batch_at(0)
        with setting():
            batches = [cold.batch_at(0), warm.batch_at(0)]
        assert [facts(batch) for batch in (*batches, *cold, *warm)] == [expected] * 4
        assert getattr(sharding, "memory_kind", "device") == batches[0]["large"].sharding.memory_kind


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_a_loader_made_under_a_setting_places_as_jax_would_there(setting):
    host = windows().rows(range(4))
    with setting():
        loader = fl.Loader(windows(), 4, stop_step=1)
        with jax.transfer_guard("allow"):
            public = {name: jax.device_put(array) for name, array in host.items()}
        inside = loader.batch_at(0)
    assert facts(inside) == facts(*loader) == facts(public)


def test_a_first_batch_may_be_taken_while_tracing():
    loader = fl.Loader(windows(), 4)
    assert jax.jit(lambda: loader.batch_at(0)["inputs"].sum())() == windows().rows(range(4))["inputs"].sum()


def test_a_batch_without_inputs_is_sharded_as_asked(caplog):
    def specs(batch):
        placed = next(iter(fl.to_device([batch], NamedSharding(MESH, P("data", "seq")))))
        return [array.sharding.spec for array in jax.tree.leaves(placed)]

    short, ids, long = (np.zeros((4, n), np.int32) for n in (3, 8, 11))
    rows, both = P("data"), P("data", "seq")
    assert specs({"extra": long, "input_ids": ids, "labels": ids}) == [rows, both, both]
    assert specs({"cu_seqlens": long, "tags": short, "tokens": ids}) == [rows, rows, both]
    assert specs(({"input_ids": ids}, long)) == [both, rows]
    cropped = fl.Loader(
        windows(), 4, sharding=NamedSharding(MESH, both), transform=lambda b, _: {"x": b["inputs"][:, :4]}
    )
    assert cropped.batch_at(0)["x"].sharding.spec == both and not caplog.records
    assert specs({"a": np.zeros((4, 8, 2)), "b": np.zeros((4, 8, 2))}) == [rows, rows]
    assert len(caplog.records) == 1 and "only the batch is split" in caplog.text


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_loader_can_be_pickled_after_a_batch(sharding):
    loader = fl.Loader(windows(), 4, sharding=sharding)
    (first,) = take(loader, 1)
    for twin in pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader):
        assert facts(take(twin, 1)[0]) == facts(first)


def test_get_state_refuses_a_mapped_file_that_was_just_rewritten(tmp_path):
    np.arange(1000, dtype=np.uint16).tofile(path := tmp_path / "a.bin")
    batches = iter(
        fl.Loader(fl.Mix({"a": fl.Windows(fl.open_corpus(path), 8)}, {"a": 1}), 2, output="numpy", prefetch=0)
    )
    next(batches)
    state = batches.get_state()
    with path.open("r+b") as file:
        file.write(b"\7")
    os.utime(path, ns=(1, 1))  # the clock may not have moved since the first write
    for call in batches.get_state, lambda: batches.set_state(state):
        with refuses(OSError, "a.bin", "changed in place"):
            call()


def test_the_size_of_an_epoch_is_fixed_once_a_loader_or_wrapper_has_the_sampler():
    for take_it in lambda rows: fl.Loader(rows, 4, epochs=1), fl.Wrapper:
        take_it(rows := fl.Windows(counting(1000), 8))
        with refuses(ValueError, "rows_per_epoch"):
            rows.rows_per_epoch = 8

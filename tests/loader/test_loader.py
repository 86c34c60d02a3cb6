import functools
import gc
import random
import signal
import time

import grain
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastloader as fl
from helpers import (
    Numbers,
    assert_resumes,
    assert_same,
    counting,
    documents_of,
    refuses,
    run_python,
    start_python,
    take,
    through_json,
)


def windows(n=10, seq_len=4, **options):
    return fl.Windows(counting(n * seq_len + 1), seq_len, **options)


@pytest.mark.parametrize("workers, prefetch", [(None, None), (1, 1), (8, 3), (3, 50), (2, 0)])
def test_batches_arrive_in_order_whatever_the_workers(workers, prefetch):
    sampler = windows(50)

    def dawdle(batch, rows):
        time.sleep(random.random() / 500)
        return batch

    for transform in None, dawdle:
        loader = fl.Loader(sampler, 3, start_step=2, workers=workers, prefetch=prefetch, transform=transform)
        batches = take(loader, 150)
        assert_same(batches, [sampler.rows(range(3 * step, 3 * step + 3)) for step in range(2, 152)])
        assert isinstance(batches[0]["inputs"], jax.Array) and batches[0]["inputs"].dtype == np.int32
        assert_same(loader.batch_at(77), batches[75])


@given(
    st.dictionaries(st.integers(1, 9), st.integers(1, 7), max_size=3),
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9)), max_size=4),
    st.booleans(),
)
def test_ramps_skips_and_finite_passes(ramp, skips, drop):
    ramp, skips = {**ramp, 0: 2}, [(start, start + n) for start, n in skips]
    rows = [g for g in range(50) if not any(start <= g < stop for start, stop in skips)]
    expected = []
    while rows:
        size = ramp[max(step for step in ramp if step <= len(expected))]
        if len(rows) >= size or not drop:
            assert fl.first_row(len(expected), ramp, skip_rows=skips) == rows[0]
            expected.append((rows + [-1] * size)[:size] if len(rows) < size else rows[:size])
        rows = rows[size:]
    sampler = windows(25)
    loader = fl.Loader(sampler, ramp, skip_rows=skips, epochs=2, drop_remainder=drop, output="numpy")
    assert len(loader) == len(expected)
    for step, (batch, numbers) in enumerate(zip(loader, np.array(expected, object), strict=True)):
        numbers = np.array(numbers, int)
        assert_same(loader.row_numbers(step), numbers)
        wanted = {name: a * (numbers >= 0)[:, None] for name, a in sampler.rows(np.maximum(numbers, 0)).items()}
        assert_same(batch, wanted if drop else {**wanted, "valid": numbers >= 0})


@pytest.mark.parametrize("n_windows, n_steps", [(1001, 16), (3, 1)])
def test_a_validation_pass_on_four_ranks_counts_every_target_once(n_windows, n_steps):
    sampler, seen = fl.Windows(counting(8 * n_windows - 2), 8, pad=True), []
    for rank in range(4):
        loader = fl.Loader(sampler, 64, epochs=1, output="numpy", rank=rank, world_size=4)
        batches = list(loader)
        assert [batch["inputs"].shape for batch in batches] == [(16, 8)] * n_steps
        assert len(loader) == loader.steps_per_epoch == n_steps
        seen += [t for batch in batches for t in batch["targets"][batch["loss_mask"]]]
    assert sorted(seen) == list(range(1, 8 * n_windows - 2))


def test_restoring_at_every_step():
    packed = fl.Packed(documents_of([3, 9, 5, 14] * 3), 6)
    mix = fl.Mix({"a": packed, "b": fl.Packed(documents_of([4, 4, 6]), 6)}, {0: {"a": 1}, 9: {"a": 1, "b": 2}})
    for make in (
        lambda output="jax": fl.Loader(windows(), 3, epochs=3, output=output),
        lambda output="jax": fl.Loader(mix, {0: 2, 4: 5}, stop_step=12, skip_rows=[(4, 7)], output=output),
    ):
        assert_resumes(make)
        grain.experimental.assert_equal_output_after_checkpoint(make("numpy"))


@pytest.mark.parametrize(
    "sampler, options, word",
    [
        (windows(seed=1), {}, "seed was 0 but is 1"),
        (fl.Windows(counting(41), 5), {}, "seq_len was 4 but is 5"),
        (windows(11), {}, "corpus.n_tokens"),
        (fl.Windows(fl.Corpus.from_arrays(np.arange(41)[::-1]), 4), {}, "corpus.tokens"),
        (windows(shuffle=False), {}, "shuffle"),
        (fl.RandomWindows(counting(41), 4), {}, "sampler was 'Windows'"),
        (fl.MarkPattern(windows(), [1]), {}, "pattern"),
        (windows(), {"batch_size": 3}, "batch_size"),
        (windows(), {"batch_size": {0: 2, 3: 4}}, "batch_size"),
        (windows(), {"skip_rows": [(7, 8)]}, "skip_rows"),
    ],
)
def test_a_state_with_another_past_is_refused_by_name(sampler, options, word):
    state = iter(fl.Loader(windows(), 2, start_step=4)).get_state()
    batches = iter(fl.Loader(sampler, **{"batch_size": 2, **options}))
    with refuses(ValueError, word):
        batches.set_state(state)
    assert batches.step == 0


def test_a_moved_corpus_and_changes_in_the_future_are_accepted(tmp_path):
    state = through_json(iter(fl.Loader(windows(), 2, start_step=4)).get_state())
    np.arange(41, dtype=np.uint16).tofile(tmp_path / "moved.bin")
    sampler = fl.Windows(fl.open_corpus(tmp_path / "moved.bin", read="pread"), 4)
    batches = iter(fl.Loader(sampler, {0: 2, 4: 3}, skip_rows=[(8, 11)], stop_step=5))
    batches.set_state(state)
    assert_same(list(batches), [sampler.rows([11, 12, 13])])


def test_states_that_would_lose_rows_or_are_no_states_are_refused():
    batches = iter(fl.Loader(windows(), 4, epochs=1))
    list(batches)
    with refuses(ValueError, "zero rows"):
        iter(fl.Loader(windows(), 4, epochs=2)).set_state(batches.get_state())
    for state, word in (3, "not a state"), ({"version": 1}, "step"), ({**batches.get_state(), "version": 2}, "version"):
        with refuses(ValueError, word):
            batches.set_state(state)


@pytest.mark.parametrize("output", ["jax", "numpy", "donated"])
def test_batches_that_are_kept_never_change(output):
    sampler = fl.RandomWindows(counting(1 << 20), 1024)
    bump = jax.jit(lambda x: x + 1, donate_argnums=0)
    kept, batches = [], iter(fl.Loader(sampler, 256, output="numpy" if output == "numpy" else "jax"))
    for batch in batches:
        if batches.step % 2:  # the others are dropped, so that their memory is used again
            view = batch["inputs"][:, 1:] if output == "numpy" else batch["targets"]
            kept.append(bump(batch["inputs"]) if output == "donated" else view)
        if len(kept) == 100:
            break
    gc.collect()
    for i, array in enumerate(kept):
        assert_same(array, sampler.rows(range(512 * i, 512 * i + 256))["targets"][:, : array.shape[1]])


def test_memory_is_recycled():
    loader = fl.Loader(windows(), 4, output="numpy", prefetch=0)
    batches = iter(loader)
    addresses = {next(batches)["inputs"].ctypes.data for _ in range(50)}
    assert len(addresses) <= 2 and all(address % 64 == 0 for address in addresses)


@pytest.mark.parametrize("error", [OSError("disk"), StopIteration(), KeyboardInterrupt()])
def test_an_error_reaches_the_caller_and_does_not_move_the_state(error):
    failing = [True]

    def transform(batch, rows):
        if failing and 10 in rows:
            raise error
        return batch

    batches = iter(fl.Loader(windows(), 2, transform=transform))
    take(batches, 5)
    state = batches.get_state()
    for _ in range(2):
        with pytest.raises(RuntimeError if isinstance(error, StopIteration) else type(error)):
            next(batches)
        assert batches.get_state() == state
    failing.clear()
    assert_same(take(batches, 2), [windows().rows([10, 11]), windows().rows([12, 13])])


def test_the_steps_before_a_bad_one_arrive_though_they_share_its_task():
    tokens = np.arange(401)
    tokens[50] = 2**40
    batches = iter(fl.Loader(fl.Windows(fl.Corpus.from_arrays(tokens), 4, shuffle=False), 2))
    assert len(take(batches, 6)) == 6
    with refuses(ValueError, "Token 50"):
        next(batches)
    assert batches.step == 6


@pytest.mark.parametrize("ending", ["break", "raise SystemExit", "time.sleep(60)"])
@pytest.mark.slow
def test_the_process_exits_promptly_and_silently(ending):
    process = start_python(f"""
        import signal, time, numpy as np, fastloader as fl
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner may have it ignored
        sampler = fl.RandomWindows(fl.Corpus.from_arrays(np.arange(99999)), 512)
        slow = iter(fl.Loader(sampler, 8, prefetch=200, transform=lambda batch, rows: time.sleep(0.2) or batch))
        placed = iter(fl.to_device(fl.Loader(sampler, 64, output="numpy")))
        try:
            for batches in zip(slow, placed, fl.Loader(sampler, 256)):
                print(flush=True)
                {ending}
        except KeyboardInterrupt:
            pass
    """)
    with process:
        process.stdout.readline()
        if "sleep" in ending:
            process.send_signal(signal.SIGINT)
        try:  # the queue holds 20 seconds of work
            assert process.communicate(timeout=3) == ("", "") and process.returncode == 0
        finally:
            process.kill()


def test_transform_sees_row_numbers_and_may_change_the_fields():
    loader = fl.Loader(windows(), 4, transform=lambda batch, rows: {"x": batch["inputs"][:, :2], "row": rows})
    assert loader.batch_at(3)["row"].tolist() == [12, 13, 14, 15]
    assert {name: (s.shape, s.dtype) for name, s in loader.spec().items()} == {
        "x": ((4, 2), "int32"),
        "row": ((4,), "int32"),
    }
    with refuses(ValueError, "'row'", 2**33, "int32"):
        loader.batch_at(2**31)
    for result in None, {"x": np.zeros(3)}, {"x": 1}:
        with refuses(Exception, "transform"):
            fl.Loader(windows(), 4, transform=lambda batch, rows, result=result: result).batch_at(0)


def test_it_is_a_grain_dataset():
    loader = fl.Loader(windows(), 2, start_step=1, stop_step=6, output="numpy")
    expected, dataset = list(loader), loader.as_map_dataset()
    assert isinstance(loader, grain.IterDataset) and isinstance(dataset, grain.MapDataset)
    assert_same([dataset[i] for i in range(len(dataset))], expected)
    assert_same(list(dataset[1::2]), expected[1::2])
    assert_resumes(lambda: loader.map(lambda batch: batch["inputs"]))
    first, second = iter(loader), iter(loader)
    assert isinstance(first, grain.DatasetIterator)
    assert_same([next(first), next(first), next(second)], [*expected[:2], expected[0]])


def test_stats_and_closing():
    with iter(fl.Loader(windows(), 2)) as batches:
        take(batches, 5)
        stats = batches.stats
    assert (stats.batches, stats.tokens, stats.bytes) == (5, 40, 320)
    assert min(stats.build_seconds, stats.place_seconds, stats.wait_seconds) > 0
    with refuses(ValueError, "closed"):
        next(batches)


def test_a_sampler_of_the_users_own_is_announced_to_and_known_by_name():
    class Watched(Numbers):
        def announce(self, row_numbers):
            announced.extend(row_numbers)

    announced = []
    batches = iter(fl.Loader(Watched(), 3, prefetch=0))
    assert next(batches)["number"].tolist() == announced == [0, 1, 2]
    with refuses(ValueError, "Watched", "Numbers"):
        iter(fl.Loader(Numbers(), 3)).set_state(batches.get_state())


@pytest.mark.parametrize(
    "options, word",
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": {1: 4}}, "step 0"),
        ({"start_step": -1}, "start_step"),
        ({"start_step": 5, "stop_step": 4}, "stop_step"),
        ({"epochs": 0}, "epochs"),
        ({"epochs": 1, "batch_size": 11, "drop_remainder": True}, "drop_remainder"),
        ({"skip_rows": (1, 2)}, "skip_rows"),
        ({"skip_rows": [(5, 2)]}, "skip_rows"),
        ({"output": "tf"}, "output"),
        ({"rank": 0, "world_size": 2}, "sharding"),
        ({"output": "numpy", "rank": 0}, "world_size"),
        ({"output": "numpy", "rank": 2, "world_size": 2}, "rank"),
        ({"output": "numpy", "rank": 0, "world_size": 3}, "divisible"),
        ({"sharding": "data"}, "sharding"),
        ({"workers": 0}, "workers"),
        ({"prefetch": -1}, "prefetch"),
    ],
)
def test_bad_arguments_are_named(options, word):
    with refuses(Exception, word):
        fl.Loader(windows(), **{"batch_size": 4, **options})


def test_host_outputs_start_no_backend_and_importing_loads_no_jax():
    out = run_python(
        """
        import sys, numpy as np, fastloader as fl
        sampler = fl.Windows(fl.Corpus.from_arrays(np.arange(99)), 4)
        print({"jax", "grain", "torch", "pyarrow", "tiktoken", "tokenizers"} & set(sys.modules))
        loader = fl.Loader(sampler, 2, output="numpy")
        batches = iter(loader)
        print(type(next(batches)["inputs"]).__name__, batches.get_state()["step"], loader.spec()["inputs"].shape)
        """,
        env={"JAX_PLATFORMS": "none-such"},
    )
    assert out.splitlines() == ["set()", "ndarray 1 (2, 4)"]


def test_what_belongs_to_an_iterator_or_a_sampler_is_pointed_out():
    loader, stream = fl.Loader(fl.Windows(counting(99), 4), 2), fl.pack_stream([[1, 2, 3]], 4, 1)
    for dataset in loader, stream, fl.to_device(stream):
        assert not hasattr(dataset, "get_state")
        with pytest.raises(AttributeError, match=r"^get_state belongs to an iterator.*batches = iter"):
            dataset.get_state()
        assert iter(dataset).get_state()["version"] == 1
    with pytest.raises(AttributeError, match="no attribute 'colour'"):
        loader.colour()
    with pytest.raises(TypeError, match=r"^sampler must be a Sampler.*but is a dataset.*fl.to_device"):
        fl.Loader(stream, 2)


@pytest.mark.parametrize("output", ["jax", "numpy"])
def test_a_transform_may_reuse_its_output_buffer(output):
    memory = np.empty(2 * 4 + 16, np.int32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:8].reshape(2, 4)  # aligned, so JAX on CPU would alias it

    def transform(batch, rows):
        buffer[:] = batch["inputs"]
        return {"inputs": buffer, "targets": batch["targets"]}

    make = functools.partial(fl.Loader, fl.Windows(counting(99), 4), 2, stop_step=9, output=output, prefetch=0)
    assert_same(list(make(transform=transform)), list(make()))

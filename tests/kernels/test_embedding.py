import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastloader as fl
import fastloader_kernels as kernels
import reference
from fastloader_kernels import capi, cores
from helpers import DATA, assert_same, documents_of, epoch, files_in, finish, run_python, start_python


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int32", "int64"])
@given(st.integers(1, 700), st.integers(0, 99))
def test_gather_equals_a_sliding_window(dtype, seq_len, seed):
    random = np.random.default_rng(seed)
    tokens = random.integers(0, min(np.iinfo(dtype).max, 2**31 - 1), 800, dtype, endpoint=True)
    starts = [0, 799 - seq_len, *random.integers(0, 800 - seq_len, 3)]
    windows = np.lib.stride_tricks.sliding_window_view(tokens, seq_len + 1)[starts]
    assert_same(kernels.gather_windows(tokens, starts, seq_len), (windows[:, :-1], windows[:, 1:]))


def test_the_public_packing_equals_the_samplers():
    corpus = documents_of([3, 9, 5, 14, 2] * 3)
    plan = kernels.plan_packing(np.cumsum([0, *corpus.document_lengths]), 8, max_segments=3)
    sampler = fl.Packed(corpus, 8, seed=5, max_segments=3, pad_id=-1)
    rows = kernels.pack_rows(np.arange(99), plan, np.arange(plan.n_rows) + plan.n_rows, seed=5, pad_id=-1)
    assert_same(rows, epoch(sampler, 1))
    assert plan.fill == sampler.stats.fill


def test_the_other_public_functions():
    assert kernels.match_pattern([[7, 7, 7, 7]], [7, 7], segment_ids=[[1, 1, 2, 2]]).tolist() == [[0, 1, 0, 1]]
    assert not kernels.match_pattern([[7]], [7, 7, 7]).any()
    assert kernels.frame_boundaries(301).tolist() == reference.boundaries(301)
    assert kernels.pool_matrix([0, 1, 3], 4).tolist() == [[1, 0, 0, 0], [0, 0.5, 0.5, 0]]


@pytest.mark.parametrize(
    "call, word",
    [
        (lambda: kernels.permute([5], 5), "indices"),
        (lambda: kernels.unpermute([0], 2**62 + 1), "n must"),
        (lambda: kernels.permute([0], 5, seed=-1), "seed"),
        (lambda: kernels.gather_windows(range(9), [5], 4), "starts"),
        (lambda: kernels.gather_windows(range(9), [-1], 4), "starts"),
        (lambda: kernels.gather_windows([0, 2**31], [0], 1), "int32"),
        (lambda: kernels.gather_windows([0.0, 1.0], [0], 1), "integers"),
        (lambda: kernels.plan_packing([0, 5, 3], 4), "doc_offsets"),
        (lambda: kernels.pack_rows([1, 2], kernels.plan_packing([0, 3], 4), [0]), "tokens"),
        (lambda: kernels.pack_rows([1], kernels.plan_packing([0, 1], 4), [0]), "no rows"),
        (lambda: kernels.match_pattern([[1]], []), "pattern"),
        (lambda: kernels.match_pattern([[1]], [1], segment_ids=[[1, 1]]), "segment_ids"),
        (lambda: kernels.frame_boundaries(9, hop_frames=0), "hop_frames"),
        (lambda: kernels.pool_matrix([0, 9], 4), "bounds"),
        (lambda: capi.address("gather_windows", np.float32), "dtype"),
    ],
)
def test_public_functions_check_their_arguments(call, word):
    with pytest.raises((ValueError, TypeError), match=word):
        call()


def test_cores_run_inside_other_compiled_code():
    @numba.njit
    def shuffled_windows(tokens, seed, inputs, targets):
        key = cores.derive_key(seed, 0)
        starts = np.array([cores.permute_index(i, 10, key) * 4 for i in range(len(inputs))])
        return cores.gather_windows_into(tokens, starts, inputs, targets)

    inputs, targets = np.empty((2, 10, 4), np.int32)
    assert shuffled_windows(np.arange(41), 3, inputs, targets) == -1
    assert_same(
        {"inputs": inputs, "targets": targets}, epoch(fl.Windows(fl.Corpus.from_arrays(np.arange(41)), 4, seed=3))
    )


def test_kernels_run_on_eight_threads():
    sampler = fl.Packed(documents_of([3, 90, 50, 140] * 50), 64)
    jobs = [range(i, i + 200) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(sampler.rows, jobs)), [sampler.rows(job) for job in jobs])


GATHER = """
    import os
    os.nice(10)  # eight of these must not starve the tests that run beside them
    import sys, numpy as np, fastloader_kernels as kernels
    print(kernels.gather_windows(np.arange(9, dtype=sys.argv[1]), [2], 2)[1].tolist())
"""


@pytest.mark.slow
def test_eight_cold_starts_at_once_leave_a_sound_cache(tmp_path):
    env, dtypes = {"NUMBA_CACHE_DIR": str(tmp_path)}, ["uint8", "uint16", "int32", "int64"]
    assert set(map(finish, [start_python(GATHER, dtype, env=env) for dtype in dtypes * 2])) == {"[[3, 4]]\n"}
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}
    assert len(written) == 8
    assert set(map(finish, [start_python(GATHER, dtype, env=env) for dtype in dtypes])) == {"[[3, 4]]\n"}
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}
    for path in written:
        path.write_bytes(path.read_bytes()[:99])
    assert run_python(GATHER, "uint8", env=env) == "[[3, 4]]\n"
    assert sum(path.stat().st_size > 99 for path in written) == 2  # the damaged entry is replaced


@pytest.fixture
def copy(tmp_path):
    """A copy of the kernels, in a folder that comes first on the path of a child started there."""
    shutil.copytree(kernels.__path__[0], tmp_path / "fastloader_kernels", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "fastloader_kernels"


def test_kernels_run_with_nowhere_to_cache(tmp_path):
    (tmp_path / "file").touch()  # not even root can write under it
    assert run_python(GATHER, "uint16", env={"NUMBA_CACHE_DIR": str(tmp_path / "file" / "x")}) == "[[3, 4]]\n"


ONE_KERNEL = """
    import logging, sys, tempfile, numpy as np
    from fastloader_kernels import _cache, cores
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    _cache._QUIET_SECONDS = float(sys.argv[1])
    if "read-only" in sys.argv:  # as Numba would find it, since root can write anywhere
        tempfile.TemporaryFile = None
    cores.derive_key(np.uint64(0), 0), cores.draw_below(9, 0, np.uint64(0))
"""


def test_the_cache_is_outside_the_package_and_slow_compiling_is_logged_once(copy, tmp_path):
    env = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path / "user"), "PYTHONDONTWRITEBYTECODE": "1"}
    before = files_in(copy)
    (line,) = run_python(ONE_KERNEL, 0.001, env=env, cwd=copy.parent).splitlines()
    assert "Compiling" in line and "fastloader compile" in line and str(tmp_path / "user" / "fastloader") in line
    assert files_in(copy) == before and len(cached := files_in(tmp_path / "user")) == 6  # two folders and two entries
    # The same sources in another place load from that cache, without writing to it.
    assert run_python(ONE_KERNEL, 0.001, "read-only", env=env) == ""
    assert run_python(ONE_KERNEL, 100, env={**env, "NUMBA_CACHE_DIR": str(tmp_path / "chosen")}) == ""
    assert files_in(tmp_path / "user") == cached and files_in(tmp_path / "chosen")


def test_a_change_to_a_callee_in_another_file_is_not_masked_by_the_cache(copy):
    code = "import numpy as np; from fastloader_kernels import cores; print(cores.draw_below(1000, 0, np.uint64(0)))"
    options = {"env": {"NUMBA_CACHE_DIR": str(copy / "cache")}, "cwd": copy.parent}
    assert int(run_python(code, **options)) == reference.draw(1000, 0, 0) > 0
    (copy / "_machine.py").write_text((copy / "_machine.py").read_text().replace("wide(64)", "wide(127)"))
    assert int(run_python(code, **options)) == 0


def test_kernels_need_only_numpy_and_numba_change_no_setting_and_survive_fork():
    out = run_python("""
        import os, sys, threading, warnings, numba, numpy as np
        for name in "fastloader jax grain pyarrow tiktoken tokenizers scipy regex tqdm".split():
            sys.modules[name] = None
        def settings():
            return repr((dict(os.environ), [v for n, v in vars(numba.config).items() if n.isupper()], np.geterr()))
        before = settings()
        import fastloader_kernels as kernels, fastloader_kernels.capi
        thread = threading.Thread(target=kernels.permute, args=([0], 9))
        thread.start(), thread.join()
        if os.fork() == 0:
            os._exit(sorted(kernels.permute(range(9), 9)) != list(range(9)))
        print(os.wait()[1], settings() == before)
    """)
    assert out == "0 True\n"


def test_c_calls_the_kernels_from_its_own_threads_without_the_gil(tmp_path):
    if not (compiler := shutil.which("cc")):
        pytest.skip("needs a C compiler")
    flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Werror", "-I", capi.get_include()]
    subprocess.run([compiler, *flags, DATA / "caller.c", "-o", tmp_path / "caller.so"], check=True)
    # PyDLL keeps the GIL through the call, so a kernel that wanted it would never return.
    run = ctypes.PyDLL(str(tmp_path / "caller.so")).run
    assert run(*(ctypes.c_void_p(capi.address(name)) for name in ("gather_windows", "pack_rows", "pool_matrix"))) == 0


@pytest.mark.parametrize("per", ["input", "target"])
@pytest.mark.parametrize("width", [1, 3, 40, 1200])  # the widest is written with streaming stores
def test_a_column_is_packed_like_the_tokens(per, width):
    plan = kernels.plan_packing([0, 3, 700, 701, 1000], 512)
    values = np.random.default_rng(0).random((1000, width), np.float32)
    rows = kernels.pack_rows(np.arange(1000), plan, range(4), seed=2)
    expected = np.where(rows["loss_mask"][..., None], values[rows[f"{per}s"]], -1)
    np.testing.assert_array_equal(kernels.pack_column(values, plan, range(4), per=per, seed=2, fill=-1), expected)
    with pytest.raises(ValueError, match="999 entries"):
        kernels.pack_column(values[1:], plan, [0])


@pytest.mark.parametrize(("dtype", "fill"), [(np.uint8, -1), (np.int32, 0.5), (np.float16, -1e9)])
def test_a_fill_must_fit_the_column(dtype, fill):
    with pytest.raises(ValueError, match="fill must fit"):
        kernels.pack_column(np.ones(9, dtype), kernels.plan_packing([0, 9], 16), [0], fill=fill)

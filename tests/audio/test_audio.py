import dataclasses
import json
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastloader as fl
import reference
from fastloader.audio import latents
from fastloader.io import local as storage
from helpers import assert_resumes, assert_same, epoch, refuses, write_track

TRACKS = {"b": (300, None, 0), "a": (750, 2000, 10_000), "short": (100, None, 20_000), "c": (129, 500, 30_000)}


@pytest.fixture
def folder(tmp_path):
    for name, track in TRACKS.items():
        write_track(tmp_path, name, *track)
    return tmp_path


def window(name, frame):
    n_frames, _, first = TRACKS[name]
    bounds = reference.boundaries(n_frames)[frame : frame + 129]
    row = {"latents": np.zeros((448, 128), np.float32), "pool": np.zeros((128, 448), np.float32)}
    row["latents"][: bounds[-1] - bounds[0]] = first + np.arange(bounds[0], bounds[-1])[:, None]
    for j in range(128):
        row["pool"][j, bounds[j] - bounds[0] : bounds[j + 1] - bounds[0]] = 1 / (bounds[j + 1] - bounds[j])
    return {**row, "targets": first + 8 * (frame + 1) + np.arange(1024).reshape(128, 8)}


def rows_of(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def test_the_check_values_of_the_timeline():
    timeline = fl.Timeline()
    lasts = [timeline.boundaries(n)[-1] for n in (1, 128, 200, 201, 300, 301, 750, 3000, 9000)]
    assert lasts == [3, 441, 689, 692, 1034, 1037, 2586, 10349, 31049]
    assert timeline.boundaries(300)[[*range(9), *range(122, 129)]].tolist() == [
        *(0, 4, 7, 11, 14, 18, 21, 25, 28),
        *(421, 424, 428, 432, 435, 439, 442),
    ]
    timeline._check_geometry()
    with pytest.raises(dataclasses.FrozenInstanceError):
        timeline.codebooks = 4


@given(st.integers(1, 2000))
def test_boundaries_equal_their_definition(n):
    assert fl.Timeline().boundaries(n).tolist() == reference.boundaries(n)


def test_bad_geometry_is_refused():
    for options, word in (
        ({"rate_latents": 100}, "no latents"),
        ({"window_latents": 441}, "window_latents"),
        ({"hop_latents": 300}, "no latents"),
    ):
        with refuses(ValueError, word):
            fl.Timeline(**options)
    for bounds in [0, 4, 4], [0, 449], [-1, 3], [0.0, 1.0]:
        with refuses(ValueError, "bounds"):
            fl.Timeline().pool_matrix(bounds)


def test_windows_run_by_track_and_time_and_the_rest_is_counted(folder):
    sampler = fl.LatentWindows(folder, shuffle=False)
    expected = [("a", 0), ("a", 128), ("a", 256), ("a", 384), ("b", 0), ("b", 128), ("c", 0)]
    assert_same(rows_of(epoch(sampler)), [window(*place) for place in expected])
    usable = sum(bound <= 2000 for bound in reference.boundaries(750)[1:])
    assert sampler.stats == latents.LatentStats(4, 7, 1, 100, 750 - usable, usable - 512 + 44 + 1)
    assert_same(
        rows_of(epoch(fl.LatentWindows(folder, tracks=["c", "b"], shuffle=False)))[:2], [window("c", 0), window("b", 0)]
    )


@pytest.mark.parametrize("random_crop", [False, True])
def test_shuffled_and_cropped_rows_are_what_explain_says(folder, random_crop):
    sampler = fl.LatentWindows(folder, random_crop=random_crop, seed=4)
    loader, starts = fl.Loader(sampler, 7, output="numpy"), {"a": set(), "b": set(), "c": set()}
    for step in range(20):
        spans = [span for (span,) in loader.explain(step)]
        assert_same(
            rows_of(loader.batch_at(step)), [window(sampler.tracks[span.document], span.start) for span in spans]
        )
        assert loader.find(1, epoch=step) == [(step, row) for row, span in enumerate(spans) if span.document == 1]
        for span in spans:
            starts[sampler.tracks[span.document]].add(span.start)
    assert starts["c"] == ({0, 1} if random_crop else {0}) and (len(starts["a"]) > 40) == random_crop
    assert reference.boundaries(750)[max(starts["a"]) + 128] <= 2000


def test_only_the_windows_bytes_are_read(folder, monkeypatch):
    sampler, sizes, read = fl.LatentWindows(folder, shuffle=False), [], storage.read_ranges
    monkeypatch.setattr(storage, "read_ranges", lambda *args: sizes.extend(args[2]) or read(*args))
    sampler.rows([4])
    assert sizes == [442 * 512]


def test_more_tracks_than_are_opened_at_once(folder, monkeypatch):
    expected = epoch(fl.LatentWindows(folder))
    monkeypatch.setattr(storage, "_MAX_OPEN", 1)
    assert_same(epoch(fl.LatentWindows(folder)), expected)


def test_mean_pool_equals_the_matrix_under_jit_and_grad(folder):
    pool, bounds = epoch(fl.LatentWindows(folder))["pool"], epoch(fl.LatentWindows(folder, pool="bounds"))["bounds"]
    assert_same(fl.Timeline().pool_matrix(bounds), pool)
    x = np.random.default_rng(0).normal(size=(7, 448, 5)).astype(np.float32)
    np.testing.assert_allclose(jax.jit(fl.mean_pool)(x, bounds), pool @ x, atol=1e-5)
    gradient = jax.jit(jax.grad(lambda x: (fl.mean_pool(x, bounds) ** 2).sum()))(x)
    np.testing.assert_allclose(gradient, 2 * pool.transpose(0, 2, 1) @ (pool @ x), atol=1e-5)
    assert not fl.mean_pool(x[0], np.zeros(129, np.int32)).any()


def test_resuming_pickling_and_cached_codes(folder, monkeypatch, cache_dir):
    assert_resumes(lambda: fl.Loader(fl.LatentWindows(folder, random_crop=True, pool="bounds"), 3, epochs=2))
    expected, state = epoch(fl.LatentWindows(folder)), iter(fl.Loader(fl.LatentWindows(folder), 2)).get_state()
    monkeypatch.setattr(latents, "_CACHE_BYTES", 0)
    pickled = pickle.dumps(fl.LatentWindows(folder))
    assert len(pickled) < 5000 and len(list(cache_dir.iterdir())) == 1
    assert_same(epoch(pickle.loads(pickled)), expected)
    write_track(folder, "b", 300, first=5)
    with refuses(ValueError, "tracks.codes"):
        iter(fl.Loader(fl.LatentWindows(folder), 2)).set_state(state)


def test_load_codes_takes_files_as_people_save_them(tmp_path):
    text = json.dumps({"audio_codes": " 1, 2,3,4,5,6,7,8\n"}, indent=1).replace("\n", "\r\n")
    for encoding in "utf-8-sig", "utf-16":
        (tmp_path / "a.json").write_bytes(text.encode(encoding))
        assert fl.load_codes(tmp_path / "a.json").tolist() == [[1, 2, 3, 4, 5, 6, 7, 8]]


@pytest.mark.parametrize(
    "codes",
    [
        "1,2,3",
        "1,2,3,4,5,6,7,x",
        "1,2,3,4,5,6,7,-8",
        "1,,3,4,5,6,7,8",
        "1,2,3,4,5,6,7,8.5",
        "9999999999," * 7 + "1",
        [1] * 8,
        None,
    ],
)
def test_bad_codes_name_the_file(folder, codes):
    (folder / "b.json").write_text(json.dumps({"audio_codes": codes}) if codes else "{")
    with refuses(ValueError, "b.json"):
        fl.LatentWindows(folder)


def test_bad_folders_name_the_file(folder):
    with refuses(ValueError, "100 usable frames"):
        fl.LatentWindows(folder, tracks=["short"])
    with refuses(FileNotFoundError, "z.vae"):
        fl.LatentWindows(folder, tracks=["z"])
    (folder / "c.vae").write_bytes(bytes(513))
    with refuses(ValueError, "c.vae", "513"):
        fl.LatentWindows(folder)
    (folder / "a.json").unlink()
    with refuses(FileNotFoundError, "a.json"):
        fl.LatentWindows(folder)
    (folder / "empty").mkdir()
    with refuses(FileNotFoundError, "empty", ".vae"):
        fl.LatentWindows(folder / "empty")

"""The paths that only cached files and large batches take: maps, and stores that bypass the processor's cache."""

import os
import pickle
from unittest import mock

import numpy as np
import pytest

import fastloader as fl
from fastloader.io.local import DiskWatch
from helpers import assert_same, refuses, write_track


@pytest.mark.parametrize("batch_size", [3, 40])
def test_maps_give_what_pread_gives_and_the_pool_follows_its_bounds(tmp_path, batch_size):
    for i, n_frames in enumerate([700, 0, 300]):
        write_track(tmp_path, str(i), n_frames, first=10000 * i)
    dense, bounds = (fl.LatentWindows(tmp_path, random_crop=True, pool=pool) for pool in ("dense", "bounds"))
    batches = []
    for is_cold in True, False:
        with mock.patch.object(DiskWatch, "is_cold", return_value=is_cold):
            batches.append(fl.Loader(dense, batch_size, output="numpy").batch_at(1))
    assert_same(*batches)
    assert len(pickle.dumps(dense)) < 10000
    edges = fl.Loader(bounds, batch_size, output="numpy").batch_at(1)["bounds"][..., None]
    inside = (edges[:, :-1] <= np.arange(448)) & (np.arange(448) < edges[:, 1:])
    assert_same(batches[1]["pool"], (inside / inside.sum(2, keepdims=True)).astype(np.float32))


def test_a_mapped_track_that_is_cut_short_is_an_error(tmp_path):
    write_track(tmp_path, "a", 700)
    with mock.patch.object(DiskWatch, "is_cold", return_value=False):
        (sampler := fl.LatentWindows(tmp_path)).rows([0])
        os.truncate(tmp_path / "a.vae", 0)
        with refuses(OSError, "a.vae changed"):
            sampler.rows([1])

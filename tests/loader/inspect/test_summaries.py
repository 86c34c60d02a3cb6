"""What a loader prints about itself, and `show` for part of a step or from a bucket."""

import time

import numpy as np
import pytest

import fastloader as fl
from helpers import assert_same, documents_of, prepare_bytes, refuses, through_json


def windows():
    return fl.Windows(documents_of([10] * 100), 8, segments=True)


def test_a_loader_and_its_iterator_say_where_they_are():
    loader = fl.Loader(rows := windows(), 4, epochs=1, output="numpy", rank=1, world_size=2)
    title, *inner = str(loader).split("\n  ")
    assert title == "Loader(batch_size=4, epochs=1, output='numpy', rank=1, world_size=2), steps 0 to 31"
    assert inner == repr(rows).splitlines()
    with iter(loader) as batches:
        next(batches)
        assert "at step 1 of 31, gave 1," in repr(batches)
    assert "closed" in repr(batches)
    (resumed := iter(loader)).set_state(batches.state_dict())
    assert resumed.step == 1
    assert "drop_remainder=True" in repr(fl.Loader(rows, 4, epochs=1, drop_remainder=True, output="numpy"))
    endless = fl.Loader(rows, 4, start_step=1000, output="numpy")
    assert "steps from 1,000 on" in repr(endless) and "at step 1,000, gave 0" in repr(iter(endless))


def test_ramps_may_come_from_json():
    ramps = {"batch_size": {0: 2, 9: 4, 10: 8}, "microbatches": {0: 1, 10: 2}}
    loaders = [fl.Loader(windows(), **own, stop_step=12, output="numpy") for own in (ramps, through_json(ramps))]
    assert_same(*map(list, loaders))
    assert fl.first_row(11, through_json(ramps["batch_size"])) == 30
    with refuses(ValueError, "step 0 twice"):
        fl.first_row(1, {0: 2, "0": 4})
    with refuses(TypeError, "batch_size", "'1e3'"):
        fl.first_row(1, {"0": 2, "1e3": 4})


def test_usage_notes_a_source_of_which_much_is_excluded():
    mix = fl.Mix({"a": windows(), "b": windows()}, {"a": 1, "b": 1})
    loader = fl.Loader(fl.Exclude(mix, {"a": [1, 2], "b": [1, 2, 3]}, from_row=8), 4, output="numpy")
    assert "exclusions" not in str(loader.usage(1))
    assert str(loader.usage(2)).count("exclusions") == 1 and "3.0% of the tokens of b" in str(loader.usage(2))


def test_show_gives_only_the_places_asked_for():
    loader = fl.Loader(windows(), 4, output="numpy")
    rows = loader.show(3).split("\nrow ")[1:]
    title, *chosen = loader.show(3, places=np.array([2, 0])).split("\nrow ")
    assert "2 of 4 rows" in title and chosen == [rows[2], rows[0]]
    assert loader.show(3, places=1).split("\nrow ")[1:] == [rows[1]]
    with refuses(ValueError, "places", "at most 3", 4):
        loader.show(3, places=[4])


@pytest.mark.slow
def test_show_does_not_wait_for_a_bucket_row_by_row(remote, server):
    prepare_bytes([f"text {i} " * 30 for i in range(400)], remote.folder)
    far, near = (fl.Loader(fl.Packed(own, 300), 32, output="numpy") for own in remote.both("train"))
    assert far.show(0) == near.show(0) and ", item " in near.show(0)
    server.configure(delay=0.1)
    started = time.monotonic()
    far.show(1)
    assert time.monotonic() - started < 16 * 0.1

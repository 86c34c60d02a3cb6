"""Shared by the tests. Tokens equal their position wherever they can, so a batch shows where it came from."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path
from unittest import mock

import numpy as np
import obstore.store
import pytest

import fastloader as fl
from fastloader.corpus.manifest import read_manifest
from fastloader.io.remote.urls import parse_url
from fastloader.prepare import tasks, worker

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def counting(n, **options):
    return fl.Corpus.from_arrays(np.arange(n, dtype=np.int32), **options)


def documents_of(lengths, mask=None, first=0):
    return fl.Corpus.from_arrays(np.arange(first, first + sum(lengths)), np.cumsum([0, *lengths]), mask)


def take(iterable, n):
    return list(itertools.islice(iterable, n))


def epoch(sampler, number=0):
    n = sampler.rows_per_epoch
    return sampler.rows(np.arange(number * n, (number + 1) * n))


def assert_same(actual, expected):
    """For batches, or lists of them, of any kind of array."""
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for a, b in zip(actual, expected, strict=True):
            assert_same(a, b)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)
    else:
        np.testing.assert_array_equal(actual, expected)


def through_json(state):
    return json.loads(json.dumps(state))


def assert_resumes(make, limit=10**9):
    """Restoring at every step, through JSON, each time from the last restored iterator, gives the unbroken run."""
    expected = take(make(), limit)
    assert expected
    iterator = iter(make())
    for step in range(len(expected)):
        state = through_json(iterator.get_state())
        iterator = iter(make())
        iterator.set_state(state)
        assert through_json(iterator.get_state()) == state
        assert_same(take(iterator, min(4, limit - step)), expected[step : step + 4])
        iterator.set_state(state)  # backwards, with the queues full
        assert_same(next(iterator), expected[step])


@contextlib.contextmanager
def refuses(kind, *words):
    with pytest.raises(kind) as caught:
        yield
    assert isinstance(caught.value, fl.FastloaderError)
    for word in words:
        assert str(word) in str(caught.value)


def start_python(code, *args, env=None, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env={**os.environ, "PYTHONPATH": paths, **(env or {})}, **pipes, **options)


def finish(process, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def run_python(code, *args, **options):
    return finish(start_python(code, *args, **options))


def command(*args, **options):
    return subprocess.run(
        [sys.executable, "-m", "fastloader", *map(str, args)], capture_output=True, text=True, **options
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Remote:
    """A local folder that is also a folder in a bucket: of the loopback server, or of a real one at `endpoint`."""

    def __init__(self, server, endpoint=None, **options):
        self._name, self._endpoint = uuid.uuid4().hex, endpoint
        self.folder, self.url = server.root / "bucket" / self._name, f"s3://bucket/{self._name}"
        self.options = {**server.options, "endpoint": endpoint or server.endpoint, **options}
        self.folder.mkdir(parents=True)

    def upload(self):
        if self._endpoint:
            assert self._endpoint.startswith("http://127.0.0.1:")
            store = obstore.store.S3Store("bucket", **self.options, client_options={"allow_http": True})
            for path in filter(Path.is_file, self.folder.rglob("*")):
                store.put(f"{self._name}/{path.relative_to(self.folder)}", path)

    def open(self, path="", **options):
        return fl.open_corpus(f"{self.url}/{path}", storage_options=self.options, **options)

    def both(self, path="", **options):
        """The corpus from the bucket, and from the disk."""
        self.upload()
        return self.open(path, **options), fl.open_corpus(self.folder / path, **options)


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def splits_in(folder, splits=("train", "val", "test"), **options):
    """The splits of a prepared folder or URL that hold documents, opened."""
    place = parse_url(str(folder), options.get("storage_options", {}), {}) or folder
    if (manifest := read_manifest(place)) is None:
        return [fl.open_corpus(folder / name) for name in splits if (folder / f"{name}.bin").exists()]
    names = [name for name in splits if name in manifest.splits and manifest.splits[name].n_tokens]
    return [fl.open_corpus(f"{folder}/{name}", **options) for name in names]


def texts_in(folder, splits=("train", "val", "test"), **options):
    """The documents of a prepared folder, decoded, without their end tokens."""
    corpora = splits_in(folder, splits, **options)
    return [corpus.decode(corpus.document(i)[:-1]) for corpus in corpora for i in range(corpus.n_documents)]


def files_in(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def prepare_bytes(inputs, out, **options):
    return fl.prepare(inputs, out, **{"tokenizer": "bytes", **options})


@contextlib.contextmanager
def small_tasks(n_bytes=3000):
    """So that a few kilobytes of input make several tasks, and a task several batches."""
    with (
        mock.patch.multiple(tasks, MIN_TASK_BYTES=n_bytes, MAX_TASK_BYTES=n_bytes),
        mock.patch.object(worker, "BATCH_CHARACTERS", n_bytes // 2),
    ):
        yield


def write_track(folder, name, n_frames, n_latents=None, first=0):
    """Latent `i` is filled with `first + i`, and code row `r` holds `first + 8 * r + range(8)`."""
    n_latents = fl.Timeline().boundaries(n_frames)[-1] if n_latents is None else n_latents
    np.repeat(np.arange(first, first + n_latents, dtype=np.float32), 128).tofile(folder / f"{name}.vae")
    codes = ",".join(map(str, range(first, first + 8 * (n_frames + 1))))
    (folder / f"{name}.json").write_text(json.dumps({"audio_codes": codes}))


class Numbers(fl.Sampler):
    """Each row is its own number."""

    rows_per_epoch = 1000

    def __init__(self):
        self.fields = {"number": fl.Field((), np.int64)}

    def fill(self, row_numbers, out):
        out["number"][:] = row_numbers

"""Audio windows and text packets, against the obvious Python."""

import itertools
import json
import os
import shutil
import string

import jax
import numpy as np
import torch

import fastloader as fl
from benchmarks import peers
from benchmarks.harness import Table, at_least, interleave, per_call, ready, tuned

PACKET_BATCH, SPAN_BYTES = 4096, 32


class Tracks(torch.utils.data.Dataset):
    """A sample at a time, with the codes and boundaries worked out beforehand."""

    def __init__(self, folder):
        self.windows = []
        for path in sorted(folder.glob("*.vae")):
            codes = fl.load_codes(path.with_suffix(".json"))[1:]
            bounds = fl.Timeline().boundaries(len(codes)).tolist()
            self.windows += [(path, bounds[j : j + 129], codes[j : j + 128]) for j in range(0, len(codes) - 127, 128)]

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, i):
        path, bounds, codes = self.windows[i]
        latents, pool, n = np.zeros((448, 128), np.float32), np.zeros((128, 448), np.float32), bounds[-1] - bounds[0]
        latents[:n] = np.fromfile(path, np.float32, n * 128, offset=bounds[0] * 512).reshape(n, 128)
        for j, (start, stop) in enumerate(itertools.pairwise(bounds)):
            pool[j, start - bounds[0] : stop - bounds[0]] = 1 / (stop - start)
        return {"latents": latents, "targets": codes, "pool": pool}


def audio(data):
    (folder := data.folder / "tracks").mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for i, n_frames in enumerate(random.integers(3000, 9000, 48).tolist()):
        random.random((fl.Timeline().boundaries(n_frames)[-1], 128), np.float32).tofile(folder / f"{i:02}.vae")
        codes = ",".join(map(str, random.integers(1024, size=8 * (n_frames + 1))))
        (folder / f"{i:02}.json").write_text(json.dumps({"audio_codes": codes}))
    os.sync()  # or writing back would compete with the timed reads
    tracks, mine = Tracks(folder), fl.LatentWindows(folder, shuffle=False).rows([77])
    assert all(np.array_equal(mine[name][0], array) for name, array in tracks[77].items())

    def theirs(workers):
        loader = peers.torch_loader(tracks, 64, workers, collate=None)
        return ready(
            jax.device_put({k: v.numpy() for k, v in batch.items()}) for _ in itertools.count() for batch in loader
        )

    workers, peer = tuned(theirs, peers.WORKERS)
    contenders = {
        f'LatentWindows, pool="{pool}"': ready(fl.Loader(fl.LatentWindows(folder, pool=pool), 64))
        for pool in ("dense", "bounds")
    }
    timings = interleave({**contenders, f"PyTorch DataLoader [{workers}]": peer})
    shutil.rmtree(folder)
    yield Table("Audio windows, batch 64", ["loader", "time a batch"], [[name, str(t)] for name, t in timings.items()])
    dense, bounds, peer = (timing.median for timing in timings.values())
    yield at_least("LatentWindows, against a PyTorch DataLoader", 9, peer / dense)
    yield at_least("LatentWindows with bounds, against the same", 10, peer / bounds)


def python_spans(text):
    ends, start, after_text = set(b"\n" + string.punctuation.encode()), 0, False
    for i, byte in enumerate(text):
        blank = byte == 32 or byte == 9
        if byte in ends or (blank and after_text):
            yield text[start : i + 1]
            start, after_text = i + 1, False
        elif i + 1 - start == SPAN_BYTES:
            span = text[start : i + 1].decode(errors="ignore").encode()
            yield span
            start += len(span)
            after_text = start <= i
        else:
            after_text = not blank


def python_batches(text):
    pairs = itertools.pairwise(itertools.chain.from_iterable(python_spans(text) for _ in itertools.count()))
    while True:
        batch = {}
        for name, spans in zip(
            ("input", "target"), zip(*itertools.islice(pairs, PACKET_BATCH), strict=True), strict=True
        ):
            padded = b"".join([span.ljust(SPAN_BYTES, b"\0") for span in spans])
            batch[f"{name}s"] = np.frombuffer(padded, np.uint8).reshape(-1, SPAN_BYTES)
            batch[f"{name}_lengths"] = np.array(list(map(len, spans)), np.int32)
        yield batch


def packets(data):
    with data.text.open(encoding="utf-8") as lines:
        (path := data.folder / "plain.txt").write_text("\n".join(json.loads(line)["text"] for line in lines))
    mine = iter(fl.PacketBatches(fl.TextChunks(path, loop=True), PACKET_BATCH, max_span_bytes=SPAN_BYTES))
    theirs = python_batches(path.read_bytes())
    for a, b in itertools.islice(zip(mine, theirs, strict=True), 50):
        assert all(np.array_equal(a[name], b[name]) for name in b)
    timings = interleave({"PacketBatches": mine.__next__, "a Python loop over bytes": theirs.__next__}, per_call)
    yield Table("Packet pairs, batch 4,096", ["", "time a batch"], [[name, str(t)] for name, t in timings.items()])
    mine, theirs = timings.values()
    yield at_least("PacketBatches, against a Python loop", 50, theirs.median / mine.median)


def run(data):
    yield from audio(data)
    yield from packets(data)

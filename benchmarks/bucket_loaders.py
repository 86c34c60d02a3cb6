"""The loaders that `bucket_peers.py` times. It runs this file as a script, in each peer's virtual environment.

So this file imports only NumPy and the standard library at the top, and a peer's packages only in that peer's process.

Every peer stores the same windows, as uncompressed uint16, and downloads whole shards to a cache on disk. Each
shuffles differently, mostly within a few shards: see its class. Batches are checked after the clock stops.
"""

import itertools
import json
import os
import pickle
import sys
import time
import types
from pathlib import Path

import numpy as np

BATCH_SIZE, SEQ_LEN = 64, 2048
WINDOW_BYTES = 2 * (SEQ_LEN + 1)
BUCKET = "peers"
TORCH = "torch==2.13.0"
LITDATA = "litdata==0.2.76"
LITDATA_NEEDS = [TORCH, "boto3==1.45.8", "filelock", "lightning-utilities", "numpy==2.4.6", "requests", "tifffile"]
OBSTORE = "obstore==0.12.1"


class PeerError(RuntimeError):
    """A peer would not install or run, or gave wrong batches."""


class Setting(dict):
    """A peer's options. Hashable, so that `harness.tuned` can take it."""

    def __hash__(self):
        return hash(frozenset(self.items()))

    def __str__(self):
        return ", ".join(f"{name}={value}" for name, value in self.items())


class PeerLoader:
    """Describes one peer, and times it inside the peer's process. Subclasses set the attributes and add these methods:

    load_modules(): imports everything, so that no import is timed.
    write(windows, folder, setting): stores `[n, SEQ_LEN + 1]` uint16 windows as shards.
    open(url, cache, setting, state): a loader, restored if `state` is not None.
    """

    name: str
    # `packages` are installed without their dependencies, which include torchvision and so a CUDA build of torch.
    packages: tuple  # the peer itself comes first
    requirements: tuple
    settings: tuple

    def __init__(self, tokens_path):
        self.tokens_path = tokens_path

    @classmethod
    def prefix(cls, setting):
        """The folder of the bucket that holds the shards for this setting."""
        return f"{cls.name}/{setting.get('format', 'shards')}-{setting['shard_mib']}mib"

    def windows(self):
        tokens = np.asarray(np.memmap(self.tokens_path, np.uint16, "r"))
        return np.lib.stride_tricks.sliding_window_view(tokens, SEQ_LEN + 1)[::SEQ_LEN]

    def write_folder(self, setting, folder):
        self.write(self.windows(), folder, setting)

    def start(self, setting, state=None):
        """The loader, and an endless iterator of `(inputs, targets)` as int32."""
        loader = self.open(f"s3://{BUCKET}/{self.prefix(setting)}", str(Path.home() / "cache"), setting, state)
        batches = (self.to_numpy(batch) for _ in itertools.count() for batch in loader)
        return loader, ((rows[:, :-1].astype(np.int32), rows[:, 1:].astype(np.int32)) for rows in batches)

    def to_numpy(self, batch):
        return batch["windows"].numpy().view(np.uint16)

    def get_state(self, loader):
        return loader.state_dict()

    def time_batches(self, setting, n_batches):
        started = time.perf_counter()
        _, batches = self.start(setting)
        first = last = next(batches)
        for _ in range(n_batches - 1):
            last = next(batches)
        seconds = time.perf_counter() - started
        batches.close()
        self.check(first, last)
        return seconds

    def write_state(self, setting, step, path):
        loader, batches = self.start(setting)
        for _ in range(step):
            next(batches)
        state = pickle.dumps(self.get_state(loader))
        Path(path).write_bytes(pickle.dumps((state, next(batches))))
        batches.close()

    def time_resume(self, setting, path):
        state, expected = pickle.loads(Path(path).read_bytes())
        state = pickle.loads(state)
        started = time.perf_counter()
        _, batches = self.start(setting, state)
        batch = next(batches)
        seconds = time.perf_counter() - started
        batches.close()
        self.check(batch)
        if not np.array_equal(batch, expected):
            raise PeerError("The batch after resuming differs from that of the unbroken run.")
        return seconds

    def check(self, *batches):
        """Raises unless the rows are windows of the corpus, out of order."""
        windows = self.windows()
        starts = windows[:, :4].copy().view(np.uint64).ravel()
        for inputs, targets in batches:
            if not inputs.shape == targets.shape == (BATCH_SIZE, SEQ_LEN):
                raise PeerError(f"A batch has the shape {inputs.shape}, not {(BATCH_SIZE, SEQ_LEN)}.")
            found = []
            for row in np.concatenate([inputs[:, :1], targets], axis=1):
                candidates = np.flatnonzero(starts == row[:4].astype(np.uint16).view(np.uint64))
                if not len(matches := candidates[(windows[candidates] == row).all(axis=1)]):
                    raise PeerError(f"The row that starts with {row[:8]} is not a window of {self.tokens_path}.")
                found.append(matches[0])
            if (np.diff(found) == 1).all():
                raise PeerError("A batch holds consecutive windows, so it was not shuffled.")


def windows_per_shard(setting):
    return (setting["shard_mib"] << 20) // WINDOW_BYTES


def collate(windows):
    """Still 16 bits wide, in a tensor: the cheapest way out of a worker."""
    import torch

    return {"windows": torch.from_numpy(np.stack(windows).view(np.int16))}


def write_litdata(windows, folder, setting):
    from litdata.streaming import Cache, TokensLoader

    cache = Cache(folder, chunk_size=windows_per_shard(setting) * (SEQ_LEN + 1), item_loader=TokensLoader())
    for i, window in enumerate(windows):
        cache[i] = window
    cache.done()
    cache.merge()


class Streaming(PeerLoader):
    """Each worker downloads one shard at a time with boto3, so more workers also mean more parallel downloads.

    `shuffle_shards` is the shuffle block, in shards. None keeps the default of 4 million samples.
    """

    name, packages = "streaming", ("mosaicml-streaming==0.13.0",)
    # It takes a file lock for every sample, and that is about 6 times slower with filelock 4.7.
    requirements = (
        *(TORCH, "boto3==1.45.8", "filelock==3.19.1", "numpy==2.1.3", "transformers==4.57.6"),
        *("brotli", "catalogue<3", "pillow", "python-snappy<1", "tqdm<5", "xxhash<4", "zstd<2"),
    )
    settings = (
        Setting(shard_mib=8, workers=0, shuffle_shards=4, predownload=512),
        Setting(shard_mib=8, workers=2, shuffle_shards=4, predownload=2048),
        Setting(shard_mib=64, workers=0, shuffle_shards=4, predownload=512),
        Setting(shard_mib=8, workers=4, shuffle_shards=None, predownload=512),
    )

    def load_modules(self):
        # Its image datasets import torchvision, which does not load beside the CPU build of torch.
        sys.modules["streaming.vision"] = types.ModuleType("streaming.vision")
        import boto3.s3.transfer  # noqa: F401
        import streaming  # noqa: F401

    def write(self, windows, folder, setting):
        from streaming import MDSWriter

        with MDSWriter(out=folder, columns={"tokens": "bytes"}, size_limit=setting["shard_mib"] << 20) as writer:
            for window in windows:
                writer.write({"tokens": window.tobytes()})

    def open(self, url, cache, setting, state):
        from streaming import StreamingDataLoader, StreamingDataset

        shards = setting["shuffle_shards"]
        dataset = StreamingDataset(
            remote=url,
            local=cache,
            batch_size=BATCH_SIZE,
            shuffle=True,
            shuffle_block_size=shards and shards * windows_per_shard(setting),
            predownload=setting["predownload"],
        )
        if setting["workers"]:
            # Forked workers would share the connection that fetched the index, and get each other's bytes.
            dataset.streams[0]._downloader.clean_up()
        loader = StreamingDataLoader(
            dataset,
            batch_size=BATCH_SIZE,
            num_workers=setting["workers"],
            collate_fn=lambda samples: collate([np.frombuffer(sample["tokens"], np.uint16) for sample in samples]),
            drop_last=True,
        )
        if state is not None:
            loader.load_state_dict(state)
        return loader


class LitData(PeerLoader):
    """It shuffles the shards, the blocks of 256 windows in each, and each block. So a batch comes from one block.

    It raises `max_pre_download` by itself, to as many as 32 shards, so that is not a setting here.
    """

    name, packages = "litdata", (LITDATA,)
    requirements = (*LITDATA_NEEDS, OBSTORE, "tqdm")
    settings = (
        Setting(shard_mib=8, workers=0, client="obstore"),
        Setting(shard_mib=8, workers=0, client="boto3"),
        Setting(shard_mib=8, workers=2, client="obstore"),
        Setting(shard_mib=64, workers=0, client="obstore"),
    )

    def load_modules(self):
        import boto3.s3.transfer  # noqa: F401
        import litdata  # noqa: F401
        import obstore.store  # noqa: F401

    def write(self, windows, folder, setting):
        write_litdata(windows, folder, setting)

    def open(self, url, cache, setting, state):
        from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
        from litdata.streaming import downloader

        # It prefers obstore, but has no option that lets obstore use plain HTTP, nor one that chooses boto3.
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
        if setting["client"] == "boto3":
            downloader._OBSTORE_AVAILABLE = False
        dataset = StreamingDataset(
            url,
            cache_dir=cache,
            item_loader=TokensLoader(SEQ_LEN + 1),
            shuffle=True,
            drop_last=True,
            max_cache_size="100GB",
            # With storage options it never takes the branch that asks the metadata address for keys.
            storage_options={
                "endpoint_url": os.environ["AWS_ENDPOINT_URL"],
                "aws_access_key_id": os.environ["AWS_ACCESS_KEY_ID"],
                "aws_secret_access_key": os.environ["AWS_SECRET_ACCESS_KEY"],
            },
        )
        loader = StreamingDataLoader(
            dataset, batch_size=BATCH_SIZE, num_workers=setting["workers"], collate_fn=collate, drop_last=True
        )
        if state is not None:
            loader.load_state_dict(state)
        return loader


class Zephon(PeerLoader):
    """It has no format of its own, so it reads Parquet or LitData's shards. It downloads them with obstore.

    It shuffles the shards and then within each. `shuffle_block="auto"` also shuffles across 8 shards.
    """

    name, packages = "zephon", ("zephon==0.2.0", LITDATA)
    requirements = (
        *(*LITDATA_NEEDS, OBSTORE, "pyarrow==27.0.0"),
        *("backports.zstd", "cloudpickle", "msgpack", "optree", "tenacity", "wrapt"),
    )
    settings = (
        Setting(format="litdata", shard_mib=64, shuffle_block=None, downloads=4, runner="inline"),
        Setting(format="parquet", shard_mib=64, shuffle_block=None, downloads=4, runner="threads"),
        Setting(format="litdata", shard_mib=8, shuffle_block=None, downloads=4, runner="threads"),
        Setting(format="parquet", shard_mib=8, shuffle_block="auto", downloads=8, runner="threads"),
    )

    def load_modules(self):
        import litdata  # noqa: F401
        import obstore.store  # noqa: F401
        import pyarrow.parquet  # noqa: F401
        import zephon  # noqa: F401

    def write(self, windows, folder, setting):
        if setting["format"] == "litdata":
            write_litdata(windows, folder, setting)
            return
        import pyarrow as pa
        import pyarrow.parquet as pq
        from zephon.build_index import build_index

        for start in range(0, len(windows), n := windows_per_shard(setting)):
            rows = np.ascontiguousarray(windows[start : start + n])
            # Parquet stores uint16 in 32 bits, so each window is one binary value instead.
            column = pa.Array.from_buffers(pa.binary(WINDOW_BYTES), len(rows), [None, pa.py_buffer(rows)])
            options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
            pq.write_table(pa.table({"tokens": column}), f"{folder}/{start // n:05}.parquet", **options)
        build_index("parquet", folder, progress=False)

    def open(self, url, cache, setting, state):
        from zephon import Dataset, Pipeline, StaticMixtureWorkSource
        from zephon.io.options import CacheOptions, StoreOptions

        source = StaticMixtureWorkSource(
            [Dataset.from_path("tokens", url, fmt=setting["format"])],
            {"tokens": 1.0},
            shuffle_within_shard=True,
            shuffle_block_size=setting["shuffle_block"],
            exhausted_policy="repeat",
        )
        # A second fetch thread was slower. Each download thread looks one shard ahead.
        pipeline = Pipeline(source).fetch(parallelism=1, max_batch=1024)
        pipeline = pipeline.prefetch(buffer_size=windows_per_shard(setting), parallelism=setting["downloads"])
        store = StoreOptions(cache=CacheOptions(enabled=True, root=cache))
        pipeline = pipeline.batch(BATCH_SIZE).options(io_options=store, runner=setting["runner"])
        if state is not None:
            pipeline.restore(state)
        return pipeline

    def to_numpy(self, batch):
        rows = [record.payload for record in batch.records]
        if isinstance(rows[0], dict):
            rows = [np.frombuffer(row["tokens"], np.uint16) for row in rows]
        return np.stack(rows)

    def get_state(self, loader):
        return loader.checkpoint()


PEERS = {"Mosaic Streaming": Streaming, "LitData": LitData, "Zephon": Zephon}


def main(name, tokens_path, method, args):
    peer = next(kind for kind in PEERS.values() if kind.name == name)(tokens_path)
    peer.load_modules()
    result = getattr(peer, method)(*args)
    (Path.home() / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

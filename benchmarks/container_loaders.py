"""Writes MDS and LitData, and times their own loaders on a disk. `containers.py` runs it in each peer's environment."""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent))
from bucket_loaders import BATCH_SIZE, PEERS, SEQ_LEN, collate

SHARD_BYTES = 64 << 20  # the default of both


def write(name, samples, folder):
    if name == "streaming":
        from streaming import MDSWriter

        with MDSWriter(out=folder, columns={"tokens": "ndarray:uint16"}, size_limit=SHARD_BYTES) as writer:
            for sample in samples:
                writer.write({"tokens": sample})
    else:
        from litdata.streaming import Cache, TokensLoader

        cache = Cache(folder, chunk_bytes=SHARD_BYTES, item_loader=TokensLoader())
        for i, sample in enumerate(samples):
            cache[i] = sample
        cache.done()
        cache.merge()


def collate_samples(samples):
    return collate([sample["tokens"] for sample in samples])


def batches(name, folder, workers):
    """Endless shuffled `(inputs, targets)` as int32, as our loader gives them."""
    options = {"batch_size": BATCH_SIZE, "num_workers": workers, "drop_last": True, "persistent_workers": workers > 0}
    if name == "streaming":
        from streaming import StreamingDataLoader, StreamingDataset

        dataset = StreamingDataset(local=folder, batch_size=BATCH_SIZE, shuffle=True)
        loader = StreamingDataLoader(dataset, collate_fn=collate_samples, **options)
    else:
        from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

        dataset = StreamingDataset(folder, item_loader=TokensLoader(SEQ_LEN + 1), shuffle=True, drop_last=True)
        loader = StreamingDataLoader(dataset, collate_fn=collate, **options)
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        rows = batch["windows"].numpy().view(np.uint16)
        yield rows[:, :-1].astype(np.int32), rows[:, 1:].astype(np.int32)


def serve(peer, folder, workers):
    """For each line of input, prints the seconds that a batch takes once the queues have emptied."""
    source = batches(peer.name, folder, workers)
    peer.check(next(source))
    print("ready", flush=True)
    for _ in sys.stdin:
        for seconds in 0.15, 0.4:
            started, n = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - started) < seconds:
                n += bool(next(source))
        print(elapsed / n, flush=True)


def main(name, own, folder, workers=None):
    """`own` is our corpus. Without `workers`, this writes its documents and its windows below `folder`."""
    peer = next(kind for kind in PEERS.values() if kind.name == name)(f"{own}/train.bin")
    peer.load_modules()
    if workers is not None:
        return serve(peer, folder, workers)
    tokens, offsets = np.fromfile(f"{own}/train.bin", np.uint16), np.load(f"{own}/train.offsets.npy")
    write(name, np.split(tokens, offsets[1:-1]), f"{folder}/documents")
    return write(name, peer.windows(), f"{folder}/windows")


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

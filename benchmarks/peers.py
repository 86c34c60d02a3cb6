"""Other ways to load windows, each at its best. All yield `inputs` and `targets` as int32 JAX arrays."""

import importlib.util
import itertools
import os
import types
import warnings

import grain
import jax
import numpy as np
import torch

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
warnings.simplefilter("ignore")
torch.set_num_threads(1)

CORES = len(os.sched_getaffinity(0))
WORKERS = sorted({0, 1, 2, CORES // 2, CORES})


def place(windows):
    """From `[batch, seq_len + 1]` ids of any dtype."""
    return jax.device_put({"inputs": windows[:, :-1].astype(np.int32), "targets": windows[:, 1:].astype(np.int32)})


class Windows:
    def __init__(self, tokens, seq_len):
        self.tokens, self.seq_len = tokens, seq_len

    def __len__(self):
        return (len(self.tokens) - 1) // self.seq_len

    def __getitem__(self, i):
        return self.tokens[i * self.seq_len : (i + 1) * self.seq_len + 1]


def _collate(windows):
    """Still 16 bits wide, in a tensor: the cheapest way out of a worker."""
    return torch.from_numpy(np.stack(windows).view(np.int16))


def torch_loader(dataset, batch_size, workers, kind=torch.utils.data.DataLoader, collate=_collate, shuffle=True):
    return kind(
        dataset,
        batch_size,
        shuffle,
        num_workers=workers,
        collate_fn=collate,
        drop_last=True,
        persistent_workers=workers > 0,
    )


def _endless(loader):
    return (place(batch.numpy().view(np.uint16)) for _ in itertools.count() for batch in loader)


class Pairs(Windows):
    def __getitem__(self, i):
        window = torch.from_numpy(super().__getitem__(i).astype(np.int32))
        return window[:-1], window[1:]


def pytorch(data, batch_size, seq_len, workers):
    """As it is usually written: a pair of tensors for each sample, and the default `collate_fn`."""
    loader = torch_loader(Pairs(data.tokens(), seq_len), batch_size, workers, collate=None)
    return (jax.device_put({"inputs": x.numpy(), "targets": y.numpy()}) for _ in itertools.count() for x, y in loader)


def tuned_pytorch(data, batch_size, seq_len, workers):
    return _endless(torch_loader(Windows(data.tokens(), seq_len), batch_size, workers))


def stateful_loader(data, batch_size, seq_len, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return torch_loader(Windows(data.tokens(), seq_len), batch_size, workers, StatefulDataLoader)


def torchdata(data, batch_size, seq_len, workers):
    return _endless(stateful_loader(data, batch_size, seq_len, workers))


def grain_dataset(data, batch_size, seq_len, threads):
    examples = grain.MapDataset.source(Windows(data.tokens(), seq_len)).shuffle(0).repeat()
    return examples.batch(batch_size, batch_fn=np.stack).to_iter_dataset(grain.ReadOptions(threads, 2 * threads))


def grain_pipeline(data, batch_size, seq_len, threads):
    return map(place, grain_dataset(data, batch_size, seq_len, threads))


def nanogpt(data, batch_size, seq_len, _):
    tokens, random = np.memmap(data.path, np.uint16, "r"), np.random.default_rng(0)
    while True:
        starts = random.integers(len(tokens) - seq_len, size=batch_size).tolist()
        inputs = np.stack([tokens[i : i + seq_len].astype(np.int32) for i in starts])
        targets = np.stack([tokens[i + 1 : i + 1 + seq_len].astype(np.int32) for i in starts])
        yield jax.device_put({"inputs": inputs, "targets": targets})


def random_windows(data, batch_size, seq_len):
    view, random = np.lib.stride_tricks.sliding_window_view(data.tokens(), seq_len + 1), np.random.default_rng(0)
    while True:
        yield view[random.integers(len(view), size=batch_size)]


def tuned_numpy(data, batch_size, seq_len, _):
    return map(place, random_windows(data, batch_size, seq_len))


def megatron_dataset(data, seq_len, n_samples=None):
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    tokenizer = types.SimpleNamespace(vocab_size=50257, eod=50256, pad=-1, unique_identifiers={})
    off = dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"], False)
    config = GPTDatasetConfig(0, seq_len, tokenizer=tokenizer, path_to_cache=str(data.folder / "megatron"), **off)
    indexed = IndexedDataset(prefix := str(data.path.with_suffix("")))
    return GPTDataset(indexed, prefix, np.arange(len(indexed), dtype=np.int32), n_samples, Split.train, config)


def _collate_megatron(samples):
    return torch.stack([torch.cat([sample["tokens"][:1], sample["labels"]]) for sample in samples]).to(torch.int16)


def megatron(data, batch_size, seq_len, workers):
    """Its dataset shuffles itself."""
    return _endless(
        torch_loader(megatron_dataset(data, seq_len), batch_size, workers, collate=_collate_megatron, shuffle=False)
    )


def litdata_loader(data, batch_size, seq_len, workers):
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    folder = data.folder / f"litdata-{data.path.stat().st_size}"
    if not (folder / "index.json").exists():
        cache, tokens, size = Cache(str(folder), chunk_size=1 << 25, item_loader=TokensLoader()), data.tokens(), 1 << 22
        for i, at in enumerate(range(0, len(tokens), size)):
            cache[i] = tokens[at : at + size]
        cache.done()
        cache.merge()
    dataset = StreamingDataset(str(folder), item_loader=TokensLoader(seq_len + 1), shuffle=True, drop_last=True)
    return StreamingDataLoader(dataset, batch_size=batch_size, num_workers=workers, collate_fn=_collate, drop_last=True)


def litdata(data, batch_size, seq_len, workers):
    return _endless(litdata_loader(data, batch_size, seq_len, workers))


USUAL = {
    "PyTorch DataLoader": (pytorch, WORKERS),
    "Grain": (grain_pipeline, WORKERS),
    "nanoGPT get_batch": (nanogpt, [0]),
}


def available(data):
    """Name: a function of (data, batch_size, seq_len, workers), and the worker counts to try."""
    found = {**USUAL, "tuned NumPy": (tuned_numpy, [0]), "DataLoader, tuned collate_fn": (tuned_pytorch, WORKERS)}
    if importlib.util.find_spec("torchdata"):
        found["StatefulDataLoader"] = torchdata, WORKERS
    if importlib.util.find_spec("megatron") and data.path.with_suffix(".idx").exists():
        found["Megatron GPTDataset"] = megatron, WORKERS
    if importlib.util.find_spec("litdata"):
        found["LitData TokensLoader"] = litdata, WORKERS
    return found

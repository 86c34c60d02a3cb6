"""Other ways to load windows, each at its best. All yield `inputs` and `targets` as int32 JAX arrays."""

import importlib.util
import itertools
import os
import types
import warnings

import jax
import numpy as np
import torch

from fastloader.cli import peers as shared
from fastloader.cli.peers import Windows, collate_narrow, torch_loader

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
warnings.simplefilter("ignore")
torch.set_num_threads(1)

CORES = len(os.sched_getaffinity(0))
WORKERS = sorted({0, 1, 2, CORES // 2, CORES})


place = shared.placer("jax")


def _over_tokens(peer):
    return lambda data, *arguments: peer(data.tokens(), *arguments)


pytorch, tuned_pytorch, grain_dataset, grain_pipeline = map(
    _over_tokens, (shared.pytorch, shared.tuned_pytorch, shared.grain_dataset, shared.grain_pipeline)
)


def _endless(loader):
    return (place(batch.numpy().view(np.uint16)) for _ in itertools.count() for batch in loader)


def stateful_loader(data, batch_size, seq_len, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return torch_loader(Windows(data.tokens(), seq_len), batch_size, workers, StatefulDataLoader)


def torchdata(data, batch_size, seq_len, workers):
    return _endless(stateful_loader(data, batch_size, seq_len, workers))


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
    return StreamingDataLoader(
        dataset, batch_size=batch_size, num_workers=workers, collate_fn=collate_narrow, drop_last=True
    )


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

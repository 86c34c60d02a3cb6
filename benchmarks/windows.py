"""Random windows, until `inputs` and `targets` are ready JAX arrays, or PyTorch tensors."""

import mmap

import jax
import numpy as np
import torch

import fastloader as fl
from benchmarks import peers
from benchmarks.harness import Table, at_least, interleave, ready, tuned

SIZES = {(12, 1024): 12, (64, 1024): 6, (256, 2048): 12}


def check_same_work(name, take, data, shape, kind=jax.Array, dtype=np.int32):
    """Shuffled windows of this corpus, with the targets one token on, as arrays of this kind and dtype."""
    batch = take()
    assert all(isinstance(a, kind) and (a.shape, a.dtype) == (shape, dtype) for a in batch.values()), name
    inputs, targets = np.asarray(batch["inputs"]), np.asarray(batch["targets"])
    assert np.array_equal(inputs[:, 1:], targets[:, :-1]) and not np.array_equal(inputs[1:, 0], targets[:-1, -1]), name
    with data.path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as whole:
        # Megatron joins documents in another order, so only a short stretch need be contiguous.
        assert any(whole.find(row[:32].astype(np.uint16).tobytes()) >= 0 for row in inputs[:4]), name


def to_pytorch(data):
    labels, usual = ["{} x {:,}".format(*shape) for shape in SIZES], "PyTorch DataLoader"
    others = {usual: peers.pytorch, "DataLoader, tuned collate_fn": peers.tuned_pytorch}
    rows, targets, chart = {name: [name] for name in ("fastloader", *others)}, [], {}
    for shape, label in zip(SIZES, labels, strict=True):
        ours = iter(fl.Loader(fl.Windows(data.corpus(), shape[1]), shape[0], output="torch"))
        contenders, workers = {"fastloader": ours.__next__}, {}
        for name, make in others.items():
            workers[name], contenders[name] = tuned(lambda n: make(data, *shape, n, "torch").__next__, peers.WORKERS)  # noqa: B023
        for name, take in contenders.items():
            check_same_work(name, take, data, shape, torch.Tensor, torch.int64)
        for name, timing in (timings := interleave(contenders)).items():
            rows[name].append(f"{timing} [{workers[name]}]" if name in workers else str(timing))
        chart[label] = {name: timing.median for name, timing in timings.items()}
        ratio = timings[usual].median / timings["fastloader"].median
        targets.append(at_least(f"Windows {label} to PyTorch tensors, against DataLoader", 5, ratio))
    title = "Windows to int64 PyTorch tensors: time a batch"
    return Table(title, ["loader", *labels], list(rows.values()), chart), *targets


def run(data):
    corpus, results, workers = data.corpus(), {}, {}
    for shape in SIZES:
        contenders = {"fastloader": ready(fl.Loader(fl.Windows(corpus, shape[1]), shape[0]))}
        for name, (make, counts) in peers.available(data).items():
            workers[shape, name], contenders[name] = tuned(lambda n: ready(make(data, *shape, n)), counts)  # noqa: B023
        for name, take in contenders.items():
            check_same_work(name, take, data, shape)
        results[shape] = interleave(contenders)

    labels = {shape: "{} x {:,}".format(*shape) for shape in SIZES}
    table = Table("Windows to JAX arrays: time a batch", ["loader", *labels.values()])
    for name in contenders:
        counts = [
            f" [{workers[s, name]}]" if len(peers.available(data).get(name, (0, ()))[1]) > 1 else "" for s in SIZES
        ]
        table.rows.append([name, *(f"{results[shape][name]}{n}" for shape, n in zip(SIZES, counts, strict=True))])
    table.chart = {labels[shape]: {name: t.median for name, t in results[shape].items()} for shape in SIZES}
    yield table
    for shape, goal in SIZES.items():
        ratios = {name: timing.median / results[shape]["fastloader"].median for name, timing in results[shape].items()}
        usual = min(ratios[name] for name in peers.USUAL)
        yield at_least(f"Windows {labels[shape]}, against the best of PyTorch, Grain and nanoGPT", goal, usual)
        yield at_least(f"Windows {labels[shape]}, against tuned NumPy", 2, ratios["tuned NumPy"])
    yield at_least(
        f"Windows {labels[shape]}, against a DataLoader with a tuned collate_fn",
        15,
        ratios["DataLoader, tuned collate_fn"],
    )
    yield from to_pytorch(data)

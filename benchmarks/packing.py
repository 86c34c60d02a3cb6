"""Packing: rows against Grain's packers, and planning against lightbinpack."""

import dataclasses
import itertools
import shutil

import grain
import numpy as np

import fastloader as fl
from benchmarks.harness import (
    Table,
    Target,
    Timing,
    at_least,
    at_most,
    in_new_process,
    interleave,
    memory,
    once,
    per_call,
    reset_peak_memory,
    tuned,
)
from fastloader.corpus.manifest import read_manifest

BATCH_SIZE, SEQ_LEN = 64, 2048


def cut_into_pieces(documents, seq_len):
    whole = (document.astype(np.int32) for document in documents)
    cut = (document[at : at + seq_len + 1] for document in whole for at in range(0, len(document) - 1, seq_len))
    return [{"inputs": piece[:-1], "targets": piece[1:]} for piece in cut]


def _our_fields(batch):
    ids, positions = batch["inputs_segment_ids"], batch["inputs_positions"]
    described = {"segment_ids": ids, "positions": positions, "loss_mask": ids > 0}
    return {"inputs": batch["inputs"], "targets": batch["targets"], **described}


def grain_batches(kind, pieces, bins, batch_size=BATCH_SIZE, seq_len=SEQ_LEN):
    """It is handed the pieces ready cut, in memory, with no threads in its way."""
    source = grain.MapDataset.source(pieces).repeat().to_iter_dataset(grain.ReadOptions(0, 0))
    lengths = {"inputs": seq_len, "targets": seq_len}
    packed = kind(source, length_struct=lengths, num_packing_bins=bins, meta_features=["targets"])
    return packed.batch(batch_size).map(_our_fields)


def fill_of(name, take):
    """Also checks that the contender gives all five fields, with the targets one token on."""
    batches = [take() for _ in range(128)]
    inputs, targets, ids, positions, mask = batches[0].values()
    assert all(array.shape == (BATCH_SIZE, SEQ_LEN) for array in batches[0].values()), name
    inside = (ids[:, 1:] == ids[:, :-1]) & mask[:, 1:]
    assert np.array_equal(inputs[:, 1:][inside], targets[:, :-1][inside]) and np.all(np.diff(positions)[inside] == 1), (
        name
    )
    return np.mean([batch["loss_mask"].mean() for batch in batches])


def rows(data):
    documents = [data.real.document(i).astype(np.int32) for i in range(data.real.n_documents)]
    pieces = cut_into_pieces(documents, SEQ_LEN)
    packed = fl.Packed(data.corpus(), SEQ_LEN)
    contenders = {
        "Packed": iter(fl.Loader(packed, BATCH_SIZE, output="numpy")).__next__,
        "pack_stream": iter(fl.pack_stream(itertools.cycle(documents), SEQ_LEN, BATCH_SIZE)).__next__,
    }
    for name in "FirstFitPackIterDataset", "BestFitPackIterDataset":
        kind = getattr(grain.experimental, name)
        bins, take = tuned(lambda n: iter(grain_batches(kind, pieces, n)).__next__, [64, 128, 512])  # noqa: B023
        contenders[f"Grain {name}, {bins} bins"] = take
    fills = {name: fill_of(name, take) for name, take in contenders.items()} | {"Packed": packed.stats.fill}
    timings = interleave(contenders, lambda take: per_call(take, calls=32))
    rates = {name: BATCH_SIZE * SEQ_LEN / timing.median for name, timing in timings.items()}
    lines = [[name, str(timings[name]), f"{rates[name] / 1e6:,.0f} M", f"{fills[name]:.3%}"] for name in timings]
    yield Table(
        "Packing 64 x 2,048, five fields, to host arrays", ["packer", "time a batch", "tokens a second", "fill"], lines
    )
    _, _, first_fit, best_fit = timings
    yield at_least(
        "Packed, against the better of Grain's packers", 40, rates["Packed"] / max(rates[first_fit], rates[best_fit])
    )
    theirs = max(fills[first_fit], fills[best_fit])
    yield Target(
        "Packed's fill", f"above Grain's {theirs:.3%}", f"{fills['Packed']:.3%}", bool(fills["Packed"] > theirs)
    )
    yield at_least("pack_stream, against Grain's first fit", 10, rates["pack_stream"] / rates[first_fit])

    numbers = {step: np.arange(BATCH_SIZE * 100).reshape(100, -1) + step * BATCH_SIZE for step in (0, 10**9)}
    cycles = {step: itertools.cycle(given) for step, given in numbers.items()}
    out = packed.rows(numbers[0][0])
    far = interleave({step: lambda cycle=cycle: packed.fill(next(cycle), out) for step, cycle in cycles.items()})
    yield at_most("Packed, the cost of step 10^9 over that of step 0", 1.1, far[10**9].median / far[0].median, "x")


def short_documents(data):
    """The same tokens, through one map whose pages are all in place, as documents of two sizes."""
    tokens = data.tokens()
    tokens[:: 1 << 11].sum()
    ends = np.cumsum(np.random.default_rng(0).geometric(1 / 128, len(tokens) // 128))
    offsets = {
        "real lengths": data.corpus().document_offsets,
        "128 tokens on average": np.concatenate([[0], ends[ends < len(tokens)], [len(tokens)]]),
    }
    samplers = {name: fl.Packed(fl.Corpus.from_arrays(tokens, own), SEQ_LEN) for name, own in offsets.items()}
    timings = interleave({n: iter(fl.Loader(own, BATCH_SIZE, output="numpy")).__next__ for n, own in samplers.items()})
    lines = [[name, str(timing)] for name, timing in timings.items()]
    yield Table("Packed 64 x 2,048, to host arrays, by the size of documents", ["documents", "time a batch"], lines)
    real, short = (timing.median for timing in timings.values())
    yield at_least("Packed on documents of 128 tokens, against real lengths", 0.65, real / short, "%")


def lengths_like(real, n):
    """Pairs in `n` documents, each no longer than a row, since lightbinpack does not split."""
    return np.resize((np.asarray(real) - 2) % SEQ_LEN + 1, n)


def plan_from_lengths(pairs, tokens):
    offsets = np.zeros(len(pairs) + 1, np.int64)
    np.cumsum(pairs + 1, out=offsets[1:])
    sampler = fl.Packed(fl.Corpus.from_arrays(tokens[: offsets[-1]], offsets), SEQ_LEN)
    sampler.rows([0])
    return sampler


def plan_from_files(small, large):
    """Seconds, and the peak of added memory in MB."""
    fl.Packed(fl.open_corpus(small), SEQ_LEN).rows([0])  # loads the kernels
    before = reset_peak_memory()
    seconds = once(lambda: fl.Packed(fl.open_corpus(large), SEQ_LEN).rows([0]))
    return seconds, memory("VmHWM") - before


def sparse_corpus(data, name, lengths):
    """A prepared corpus with these document lengths, whose tokens take no space."""
    folder = data.folder / name
    fl.write_corpus(folder, [[0]], overwrite=True)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    np.save(folder / "train.offsets.npy", offsets)
    data.sparse(f"{name}/train.bin", int(offsets[-1]))
    manifest = read_manifest(folder)
    train = dataclasses.replace(manifest.splits["train"], n_documents=len(lengths), n_tokens=int(offsets[-1]))
    (folder / "manifest.json").write_text(dataclasses.replace(manifest, splits={"train": train}).to_json())
    return folder


def planning(data):
    from lightbinpack import obfd

    real = data.real.document_lengths
    pairs = lengths_like(real, 2_000_000)
    tokens, as_list = np.zeros(pairs.sum() + len(pairs), np.uint8), pairs.tolist()
    assert plan_from_lengths(pairs, tokens).rows_per_epoch <= len(obfd(as_list, SEQ_LEN))
    timings = interleave(
        {"Packed": lambda: plan_from_lengths(pairs, tokens), "obfd": lambda: obfd(as_list, SEQ_LEN)}, once
    )
    yield Table(
        "Planning 2 M documents, from their lengths", ["planner", "time"], [[n, str(t)] for n, t in timings.items()]
    )
    yield at_least(
        "Planning 2 M documents, against lightbinpack's obfd", 10, timings["obfd"].median / timings["Packed"].median
    )

    table = Table(
        "Planning from files", ["documents", "first time", "for each document", "peak for each", "from the cache"]
    )
    each = []
    for n in 2_000_000, 20_000_000, 100_000_000:
        folder, first, again = sparse_corpus(data, "planned", np.resize(real, n)), Timing(), Timing()
        for _ in range(3):
            (folder / "train.bin").touch()  # makes the cached plan stale
            seconds, peak = in_new_process(plan_from_files, data.folder / "real", folder)
            first.append(seconds)
            again.append(in_new_process(plan_from_files, data.folder / "real", folder)[0])
        each.append(first.median / n)
        table.rows.append(
            [f"{n // 10**6} M", str(first), f"{each[-1] * 1e9:.0f} ns", f"{peak * 1e6 / n:.1f} bytes", str(again)]
        )
    shutil.rmtree(folder)
    yield table
    yield at_most("Planning, the cost for each document at 100 M over that at 2 M", 1.5, each[-1] / each[0], "x")
    yield at_most("Planning 100 M documents, peak memory for each", 16, peak * 1e6 / n, " bytes")
    yield at_most("Reopening the plan of 100 M documents", 1, again.median, " s")


def run(data):
    yield from rows(data)
    yield from short_documents(data)
    yield from planning(data)

"""`Padded` with a label against a `DataLoader` that pads, and what `align` costs a `Packed`."""

import itertools
from pathlib import Path

import jax
import numpy as np
import torch

import fastloader as fl
from benchmarks.data import write_megatron_index
from benchmarks.harness import Table, at_least, at_most, interleave, per_call, ready, tuned
from benchmarks.peers import WORKERS, torch_loader

SEQ_LEN, BATCH_SIZES, N_EXAMPLES = 512, (32, 256), 1_000_000
PACKED_ROWS, PACKED_LEN, ALIGNS = 64, 2048, (1, 16, 64)
ROUNDS = 15


def mapped(corpus):
    """Reads every page, so that no contender is timed while its map is filled."""
    for at in range(0, corpus.n_tokens, 1 << 22):
        corpus.tokens(at, min(at + (1 << 22), corpus.n_tokens))
    return corpus


def examples(data):
    """The mapped tokens, cut to the sequence lengths of BERT's Wikipedia set."""
    lengths, counts = np.loadtxt(Path(__file__).parents[1] / "tests/data/wikipedia-512.txt", np.int64).T
    lengths = np.random.default_rng(0).choice(lengths, N_EXAMPLES, p=counts / counts.sum())
    lengths = lengths[np.cumsum(lengths) <= len(data.tokens())]
    path = data.folder / f"examples-{data.path.stat().st_size}.bin"
    if not path.with_suffix(".idx").exists():
        data.tokens()[: lengths.sum()].tofile(path)
        write_megatron_index(path.with_suffix(".idx"), lengths)
    tokens = np.asarray(np.memmap(path, np.uint16, "r"))
    tokens.sum()  # as in `mapped`
    return mapped(fl.open_corpus(path)), tokens


class Labelled:
    def __init__(self, tokens, offsets, labels):
        self.tokens, self.offsets, self.labels = tokens, offsets.tolist(), labels.tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        return self.tokens[self.offsets[i] : self.offsets[i + 1]], self.labels[i]


def usual_collate(samples):
    """`pad_sequence`, and the fields of `Padded`. A jitted step needs one shape, so rows are padded to `SEQ_LEN`."""
    rows = [torch.from_numpy(ids.astype(np.int32)) for ids, _ in samples]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([len(row) for row in rows], dtype=torch.int32)
    real = (slots := torch.arange(SEQ_LEN, dtype=torch.int32)) < lengths[:, None]
    return {
        "tokens": torch.nn.functional.pad(tokens, (0, SEQ_LEN - tokens.shape[1])),
        "segment_ids": real.int(),
        "positions": slots * real,
        "loss_mask": real & (slots > 0),
        "length": lengths,
        "label": torch.tensor([label for _, label in samples]),
    }


def least_collate(samples):
    """The least that a classifier needs: three arrays, and one copy of each sample, with NumPy."""
    tokens, mask = np.zeros((len(samples), SEQ_LEN), np.int32), np.zeros((len(samples), SEQ_LEN), bool)
    for i, (ids, _) in enumerate(samples):
        tokens[i, : len(ids)], mask[i, : len(ids)] = ids, True
    batch = {"tokens": tokens, "segment_ids": mask, "label": np.float32([label for _, label in samples])}
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def pytorch(dataset, batch_size, workers, collate):
    loader = torch_loader(dataset, batch_size, workers, collate=collate)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return ready(jax.device_put({name: tensor.numpy() for name, tensor in batch.items()}) for batch in batches)


def briefly(take):
    return per_call(take, seconds=0.2)


def labelled(corpus, tokens):
    """Each label is its example's length, so that a batch shows that it is right."""
    labels = corpus.document_lengths.astype(np.float32)
    rows = fl.Columns(fl.Padded(corpus.attach({"label": labels}, per="document"), SEQ_LEN, shift=False), ["label"])
    left = fl.Columns(fl.Padded(rows.sampler.corpus, SEQ_LEN, shift=False, side="left"), ["label"])
    dataset = Labelled(tokens, corpus.document_offsets, labels)
    header = ["batch", "loader", "arrays", "time a batch", "examples a second"]
    table, targets = Table("Padded examples with a label, at Wikipedia's lengths, to JAX arrays", header), []
    for size in BATCH_SIZES:
        contenders = {"Padded": ready(fl.Loader(rows, size)), "Padded, on the left": ready(fl.Loader(left, size))}
        for name, collate in ("pad_sequence", usual_collate), ("a NumPy collate_fn", least_collate):
            workers, take = tuned(lambda n: pytorch(dataset, size, n, collate), WORKERS, briefly)  # noqa: B023
            contenders[f"DataLoader, {name}, {workers} workers"] = take
        batches = {name: take() for name, take in contenders.items()}
        for name, batch in batches.items():
            assert batch["tokens"].shape == (size, SEQ_LEN) and np.array_equal(
                batch["segment_ids"].sum(1), batch["label"]
            ), name
        timings = interleave(contenders, briefly, ROUNDS)
        for name, timing in timings.items():
            table.rows.append(
                [f"{size} x {SEQ_LEN}", name, len(batches[name]), str(timing), f"{size / timing.median:,.0f}"]
            )
        ours, _, usual, _ = (timing.median for timing in timings.values())
        what = f"Padded with a label, {size} rows, against a DataLoader that pads the same fields"
        targets.append(at_least(what, 10, usual / ours))
    return table, *targets


def aligned(corpora):
    header = ["documents", "align", "time a batch", "rate lost", "fill"]
    table, worst = Table(f"Aligned segments, {PACKED_ROWS} x {PACKED_LEN:,} to host arrays", header), 0
    for name, corpus in corpora.items():
        samplers = {align: fl.Packed(corpus, PACKED_LEN, align=align) for align in ALIGNS}
        loaders = {align: iter(fl.Loader(own, PACKED_ROWS, output="numpy")).__next__ for align, own in samplers.items()}
        timings = interleave(loaders, briefly)
        for align, timing in timings.items():
            worst = max(worst, lost := 1 - timings[1].median / timing.median)
            table.rows.append([name, align, str(timing), f"{lost:.1%}", f"{samplers[align].stats.fill:.2%}"])
    return table, at_most("align, the share of Packed's rate lost at worst", 0.15, worst, "%")


def run(data):
    corpus, tokens = examples(data)
    yield from aligned({"whole files": mapped(data.corpus()), "Wikipedia's lengths": corpus})
    yield from labelled(corpus, tokens)

"""How long devices wait for the slowest, with and without `balance`: by a model, and by timing a real attention."""

import itertools
import time

import numpy as np
import torch

import fastloader as fl
from benchmarks.harness import Table, at_most, interleave

SEQ_LEN, SEQ_LENS = 32_768, (8192, 32_768, 131_072)
# Devices, rows on each, and micro-batches; with the most that the slowest may exceed the mean.
MODELLED = {(8, 4, 1): 0.03, (64, 2, 1): None, (32, 2, 8): 0.02}
MODELLED_ROWS = 10_240
TIMED_STEPS = {(8, 4, 1): 4, (8, 2, 4): 2}
CROSSOVER = 57_000  # the length of a segment whose attention costs as much as all its other work, in an 8B model
HEAD_WIDTH, TIMED_ROUNDS = 16, 3


def label(layout):
    return " x ".join(map(str, layout))


def loader(sampler, layout, balance):
    n_devices, n_rows, count = layout
    options = {"output": "numpy", "rank": 0, "world_size": n_devices, "microbatches": count}
    return fl.Loader(sampler, n_devices * n_rows * count, balance=balance, **options)


def segment_lengths(sampler, layout, balance, n_steps):
    """For each micro-batch of each step, and for each device, the lengths of its segments."""
    (n_devices, n_rows, count), own, found = layout, loader(sampler, layout, balance), []
    for step in range(n_steps):
        shares = [[[] for _ in range(n_devices)] for _ in range(count)]
        for place, spans in enumerate(own.explain(step)):
            shares[place % count][place // count // n_rows] += [span.stop - span.start - 1 for span in spans]
        found += shares
    return found


def squares(lengths):
    return np.array([[np.square(share).sum() for share in shares] for shares in lengths])


def slowest_over_mean(times):
    return times.max(1).sum() / times.mean(1).sum()


def modelled(corpus):
    table = Table(
        "Balance, modelled: the slowest device's time over the mean, without and with",
        ["devices x rows x micro-batches", *(f"{seq_len:,} tokens" for seq_len in SEQ_LENS)],
    )
    samplers, targets = {seq_len: fl.Packed(corpus, seq_len) for seq_len in SEQ_LENS}, []
    for layout, most in MODELLED.items():
        table.rows.append([label(layout)])
        for seq_len, sampler in samplers.items():
            n_steps = min(MODELLED_ROWS, sampler.rows_per_epoch) // np.prod(layout) or 1
            before, after = (
                slowest_over_mean(
                    layout[1] * seq_len + squares(segment_lengths(sampler, layout, balance, n_steps)) / CROSSOVER
                )
                for balance in (False, True)
            )
            table.rows[-1].append(f"{before:.3f}, {after:.3f}")
            if most and seq_len == SEQ_LEN:
                what = f"Balanced {label(layout)} at 32,768 tokens, the modelled slowest device above the mean"
                targets.append(at_most(what, most, after - 1, "%"))
    return table, *targets


def overhead(corpus):
    """What a host spends on one step's global row numbers."""
    sources = {str(seed): fl.Packed(corpus, SEQ_LEN, seed=seed) for seed in range(100)}
    samplers = {"Packed": sources["0"], "Mix of 100 Packed": fl.Mix(sources, dict.fromkeys(sources, 1))}
    samplers["Windows with segments"] = fl.Windows(corpus, SEQ_LEN, segments=True)

    def stepping(own):
        steps = itertools.count()
        return lambda: own.row_numbers(next(steps))

    cases = itertools.product(samplers, (False, True))
    timings = interleave({(name, flag): stepping(loader(samplers[name], (32, 2, 8), flag)) for name, flag in cases})
    rows = [[name, str(timings[name, False]), str(timings[name, True])] for name in samplers]
    yield Table("Ordering a step of 512 x 32,768", ["sampler", "without balance", "with"], rows)
    added = max(timings[name, True].median - timings[name, False].median for name in samplers)
    yield at_most("Balance, added to a step of 512 rows at worst", 1, 1e3 * added, " ms")


def timed(corpus):
    """PyTorch's causal attention, one head on one thread, is called for each segment of one device after another."""
    torch.set_num_threads(1)
    sampler, values = fl.Packed(corpus, SEQ_LEN), torch.randn(3, 1, 1, SEQ_LEN, HEAD_WIDTH)

    def attend(lengths):
        started = time.thread_time()
        for n in lengths:
            torch.nn.functional.scaled_dot_product_attention(*values[..., :n, :], is_causal=True)
        return time.thread_time() - started

    header = ["devices x rows x micro-batches", "steps", "without balance", "with", "ratio", "ratio by squared lengths"]
    table = Table("Balance, timed: attention alone at 32,768 tokens, the sum of the slowest devices", header)
    for layout, n_steps in TIMED_STEPS.items():
        cases = [segment_lengths(sampler, layout, balance, n_steps) for balance in (False, True)]
        seconds = np.empty((TIMED_ROUNDS, len(cases[0]), layout[0], 2))
        for index in np.ndindex(seconds.shape):
            _, microbatch, device, case = index
            seconds[index] = attend(cases[case][microbatch][device])
        before, after = np.median(seconds, 0).max(1).sum(0)
        expected = np.divide(*(squares(case).max(1).sum() for case in cases))
        table.rows.append(
            [label(layout), n_steps, f"{before:.2f} s", f"{after:.2f} s", f"{before / after:.2f}", f"{expected:.2f}"]
        )
    return table


def run(data):
    corpus = data.corpus()
    yield from modelled(corpus)
    yield from overhead(corpus)
    yield timed(corpus)

"""Interleaved timing, and the tables that every benchmark returns."""

import dataclasses
import json
import math
import statistics
import subprocess
import sys
import time

ROUNDS = 7


@dataclasses.dataclass
class Table:
    title: str
    header: list
    rows: list = dataclasses.field(default_factory=list)
    # For the chart: {group: {contender: seconds a batch}}
    chart: dict = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Target:
    what: str
    goal: str
    measured: str
    met: bool


def at_least(what, goal, value, unit="x"):
    show = (lambda v: f"{v:.0%}") if unit == "%" else (lambda v: f"{v:.3g}x")
    return Target(what, show(goal), show(value), bool(value >= goal))


def at_most(what, goal, value, unit):
    show = (
        (lambda v: f"{v:.1%}") if unit == "%" else (lambda v: f"{v:,.{0 if v >= 100 else 2 if v < 10 else 1}f}{unit}")
    )
    return Target(what, f"at most {show(goal)}", show(value), bool(value <= goal))


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


class Timing(list):
    """Seconds, one for each round."""

    @property
    def median(self):
        return statistics.median(self)

    def __str__(self):
        """The median, and half the range between the quartiles."""
        low, _, high = statistics.quantiles(self, method="inclusive")
        return f"{duration(self.median)} ±{(high - low) / 2 / self.median:.0%}"


def once(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def per_call(function, seconds=0.4, calls=24):
    """The first calls go untimed, because they empty queues that filled while others ran."""
    for share in 0.3, 1:
        started, n = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds * share or n < calls * share:
            function()
            n += 1
    return elapsed / n


def interleave(contenders, measure=per_call, rounds=ROUNDS):
    timings = {name: Timing() for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            time.sleep(0.1)  # lets the last one's prefetching come to rest
            timings[name].append(measure(function))
    return timings


def tuned(make, settings, measure=per_call):
    """Of `make(setting)` for each setting, the fastest, with its setting."""
    candidates = {setting: make(setting) for setting in settings}
    timings = interleave(candidates, measure, 3) if len(candidates) > 1 else None
    best = min(candidates, key=lambda setting: timings[setting].median if timings else 0)
    return best, candidates[best]


def ready(batches):
    """A function that takes the next batch, and waits until all its arrays are on the device."""
    from jax.tree_util import tree_leaves

    batches = iter(batches)

    def take():
        batch = next(batches)
        for array in tree_leaves(batch):
            array.block_until_ready()
        return batch

    return take


def training_table(title, contenders, train_step, weights, n_steps):
    """Each contender gives a batch when called. `train_step(weights, batch)` gives new weights and the loss."""
    shares = {take: Timing() for take in contenders.values()}

    def measure(take):
        nonlocal weights
        started, waited = time.perf_counter(), 0
        for _ in range(n_steps):
            asked = time.perf_counter()
            batch = take()
            waited += time.perf_counter() - asked
            weights, loss = train_step(weights, batch)
            loss.block_until_ready()
        shares[take].append(waited / (elapsed := time.perf_counter() - started))
        return elapsed / n_steps

    for take in contenders.values():  # compiles
        weights, loss = train_step(weights, take())
        assert math.isfinite(loss)
    timings = interleave(contenders, measure)
    rows = [[name, str(timings[name]), f"{shares[take].median:.1%}"] for name, take in contenders.items()]
    return Table(title, ["loader", "time a step", "share spent waiting"], rows)


def in_new_process(function, *args, env=None):
    """Calls a module's function in a fresh interpreter. Arguments and result are JSON."""
    code = (
        f"import json, sys; from {function.__module__} import {function.__name__} as f\n"
        "print('\\n' + json.dumps(f(*json.loads(sys.argv[1]))))"
    )
    command = [sys.executable, "-c", code, json.dumps(args, default=str)]
    result = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(result.stdout.splitlines()[-1])


def memory(field, process="self"):
    """A field of /proc/self/status, such as RssAnon, in MB."""
    with open(f"/proc/{process}/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(f"{field}:")) * 1024 / 1e6


def reset_peak_memory():
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    return memory("VmRSS")

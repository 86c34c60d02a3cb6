"""Interleaved timing, and the tables that every benchmark returns."""

import dataclasses
import importlib.util
import json
import math
import subprocess
import sys
import time
from pathlib import Path

# Shared with `fastloader benchmark`. It is loaded by its path, since some benchmarks time the import of fastloader, or
# run with another version of it.
_spec = importlib.util.spec_from_file_location("timing", Path(__file__).parent.parent / "fastloader/cli/timing.py")
_spec.loader.exec_module(_timing := importlib.util.module_from_spec(_spec))
ROUNDS, Timing, duration, interleave, per_call, ready, tuned = (
    getattr(_timing, name) for name in ("ROUNDS", "Timing", "duration", "interleave", "per_call", "ready", "tuned")
)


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


def once(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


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

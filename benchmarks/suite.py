"""The list of benchmarks. Each is a module whose `run(data)` yields tables and targets."""

import dataclasses
import importlib

from benchmarks.data import Data

NAMES = (
    "accelerator",
    "windows",
    "training",
    "compact",
    "balance",
    "steps",
    "kernel",
    "startup",
    "packing",
    "mixing",
    "views",
    "arrow",
    "steering",
    "buckets",
    "shuffling",
    "preparing",
    "scaling",
    "conversations",
    "streams",
    "columns",
    "annotating",
    "padding",
    "lengths",
    "recipes",
    "filters",
    "copying",
    "containers",
)


def measure(name, scratch, corpus, text):
    results = importlib.import_module(f"benchmarks.{name}").run(Data(scratch, corpus, text))
    return [dataclasses.asdict(result) for result in results]

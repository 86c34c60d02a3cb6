"""Time fastloader on your corpus, beside PyTorch's DataLoader, Grain and your own loader."""

import argparse
import functools
import importlib
import importlib.util
import inspect
import itertools
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import fastloader as fl
from fastloader.cli import peers
from fastloader.cli.inspect import add_opening_arguments, opening_options
from fastloader.cli.timing import ROUNDS, Timing, interleave, per_call, ready, tuned
from fastloader.corpus import contents_of
from fastloader.errors import BadTypeError, BadValueError, check_int
from fastloader.prepare.processes import usable_cores

_COPIED_TOKENS = 1 << 27  # what the peers read: far more than a processor's cache holds
_MAX_WORKERS = 16
_PEERS = {
    "PyTorch DataLoader": ("torch", peers.pytorch),
    "DataLoader, tuned collate_fn": ("torch", peers.tuned_pytorch),
    "Grain": ("grain", peers.grain_pipeline),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="CORPUS", help="any path or URL that open_corpus takes")
    add("--batch-size", type=int, default=64, metavar="N", help="rows in a batch (default: 64)")
    add("--seq-len", type=int, default=1024, metavar="N", help="the length of a row (default: 1024)")
    add("--output", choices=("jax", "numpy", "torch"), default="jax", help="the type of the arrays (default: jax)")
    add(
        "--against",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="a function that returns your own iterable of batches; may be repeated. It is passed any of paths, "
        "batch_size, seq_len and output that it has as arguments",
    )
    add("--no-peers", dest="with_peers", action="store_false", help="leave out PyTorch's DataLoader and Grain")
    add("--rounds", type=int, default=ROUNDS, metavar="N", help=f"turns for each loader, 2 or more (default: {ROUNDS})")
    add("--seconds", type=float, default=0.4, metavar="S", help="the length of a turn (default: 0.4)")
    add("--json", action="store_true", dest="as_json", help="print JSON")
    add_opening_arguments(parser)


def _users_function(name: str, offered: dict[str, Any]) -> Callable[[], Any]:
    """Finds `module:function`, and binds those of the `offered` arguments that it takes."""
    module, _, attribute = name.rpartition(":")
    remedy = "Write it as module:function, for a module that is installed or in this folder."
    if not all(part.isidentifier() for part in (*module.split("."), attribute)):
        raise BadValueError(f"--against is {name!r}. {remedy}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        function = getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # from the user's own code, whose traceback they need
        raise BadValueError(f"--against is {name!r}, but there is no module {error.name}. {remedy}") from None
    if not callable(function):
        raise BadValueError(f"--against is {name!r}, but {module} has no function {attribute}. {remedy}")
    signature = inspect.signature(function)
    arguments = {key: value for key, value in offered.items() if key in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise BadTypeError(f"--against {name} cannot be called ({error}). It may take only {list(offered)}.") from None
    return functools.partial(function, **arguments)


def _endless(name: str, make: Callable[[], Any]) -> Iterator[Any]:
    """Iterates over `make()` again and again, as a training loop would. An iterator is made anew when it ends."""
    batches = None
    while True:
        if batches is None or isinstance(batches, Iterator):
            batches = make()
        if isinstance(batches, str | Mapping) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
            raise BadTypeError(f"--against {name} returned a {type(batches).__name__}. Return an iterable of batches.")
        iterator = iter(batches)
        if not (first := list(itertools.islice(iterator, 1))):
            raise BadValueError(f"--against {name} gave no batch. Return a new iterable of batches from each call.")
        yield from itertools.chain(first, iterator)


def _result(name: str, batch: Any, timing: Timing, workers: int | None) -> dict[str, Any]:
    """A batch's tokens are the entries of its first array of two dimensions or, if it has none, of any array."""
    from jax.tree_util import tree_leaves

    leaves = tree_leaves(list(batch.values()) if isinstance(batch, Mapping) else batch)
    array = min((leaf for leaf in leaves if hasattr(leaf, "shape")), key=lambda a: len(a.shape) != 2, default=None)
    gives, rate = "no array", None
    if array is not None:
        library = type(array).__module__.partition(".")[0].replace("jaxlib", "jax")
        gives = f"{library} {str(array.dtype).removeprefix('torch.')}{list(array.shape)}"
        rate = math.prod(array.shape) / timing.median
    return {"loader": name, "gives": gives, "workers": workers, "seconds": timing, "tokens_per_second": rate}


def _table(results: list[dict[str, Any]]) -> str:
    rows = [["loader", "gives", "workers", "time a batch", "tokens a second", "relative"]]
    for result in results:
        rate, workers = result["tokens_per_second"], result["workers"]
        rates = [f"{float(f'{rate:.3g}'):,.0f}", f"{rate / results[0]['tokens_per_second']:.2f}x"] if rate else ["", ""]
        rows.append(
            [result["loader"], result["gives"], f"{'' if workers is None else workers}", str(result["seconds"])]
        )
        rows[-1] += rates
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ([f"{cell:{'<' if i < 2 else '>'}{widths[i]}}" for i, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in cells)


def run(paths: list[str], batch_size: int, seq_len: int, output: str, **options: Any) -> None:
    shape = check_int("--batch-size", batch_size), check_int("--seq-len", seq_len)
    rounds, measure = (
        check_int("--rounds", options["rounds"], 2),
        functools.partial(per_call, seconds=options["seconds"]),
    )
    if not 0 < options["seconds"] < math.inf:
        raise BadValueError(f"--seconds must be above 0, but is {options['seconds']}.")
    offered = {"paths": paths, "batch_size": batch_size, "seq_len": seq_len, "output": output}
    theirs = {name: _users_function(name, offered) for name in options["against"]}
    corpus = fl.open_corpus(paths, **opening_options(options))
    contents, notes = contents_of(corpus), []
    if corpus.n_tokens <= batch_size * seq_len:
        raise BadValueError(
            f"{contents.name} holds {corpus.n_tokens:,} tokens, but one batch of {batch_size} x {seq_len} needs "
            f"{batch_size * seq_len + 1:,}. Lower --batch-size or --seq-len."
        )

    def ours(own: fl.Corpus, shuffle: Any = True) -> Any:
        return ready(fl.Loader(fl.Windows(own, seq_len, shuffle=shuffle), batch_size, output=output))

    if is_remote := contents.extents.remote_bytes > 0:
        notes.append("fastloader reads the bucket, with BlockShuffle.")
    contenders = {"fastloader": ours(corpus, fl.BlockShuffle() if is_remote else True)}
    contenders |= {name: ready(_endless(name, make)) for name, make in theirs.items()}
    batches, workers = {name: take() for name, take in contenders.items()}, {}  # so that a failure comes early
    cores = usable_cores()
    print("Timing. Keep the machine otherwise idle.", file=sys.stderr)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "os.fork|This DataLoader will create|This process .* is multi-threaded")
        if options["with_peers"]:
            tokens = corpus.tokens(0, min(corpus.n_tokens, max(_COPIED_TOKENS, batch_size * seq_len + 1)))
            part = "the corpus" if len(tokens) == corpus.n_tokens else f"the first {len(tokens):,} tokens"
            notes.append(f"The peers read a copy of {part} in memory, each with the best of several worker counts.")
            if is_remote or len(tokens) < corpus.n_tokens:
                contenders["fastloader, from that copy"] = ours(fl.Corpus.from_arrays(tokens))
            counts = sorted({min(n, _MAX_WORKERS) for n in (0, 1, 2, cores // 2, cores)})
            for name, (package, peer) in _PEERS.items():
                if importlib.util.find_spec(package) is None:
                    notes.append(f"{name} is left out, since {package} is not installed.")
                    continue
                make = functools.partial(peer, tokens, *shape, output=output)
                workers[name], contenders[name] = tuned(lambda n: ready(make(n)), counts, measure)  # noqa: B023
        batches |= {name: take() for name, take in contenders.items() if name not in batches}
        timings = interleave(contenders, measure, rounds)
    results = [_result(name, batches[name], timing, workers.get(name)) for name, timing in timings.items()]
    if options["as_json"]:
        print(json.dumps({**offered, "cores": cores, "results": results, "notes": notes}, indent=2))
        return
    device = f", to {next(iter(batches['fastloader']['inputs'].devices())).device_kind}" if output == "jax" else ""
    title = f"Shuffled windows of {contents.name}, {batch_size} x {seq_len:,}, on {cores} cores{device}"
    print("\n\n".join([title, _table(results), "\n".join(notes)]).rstrip())

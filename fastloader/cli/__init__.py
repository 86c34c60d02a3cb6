"""The `fastloader` command."""

import argparse
import importlib.metadata
import io
import os
import sys
from collections.abc import Sequence

from fastloader.cli import benchmark, compile, demo, inspect, prepare
from fastloader.errors import FastloaderError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastloader", description="A fast, deterministic data loader for JAX.")
    parser.add_argument("--version", action="version", version=f"fastloader {importlib.metadata.version('fastloader')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in prepare, inspect, benchmark, compile, demo:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a corpus may hold characters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    options = vars(parser.parse_args(argv))
    try:
        options.pop("run")(**options)
        sys.stdout.flush()
    except FastloaderError as error:
        print(f"fastloader: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; the flush at exit must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0

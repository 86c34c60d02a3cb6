"""Compile the kernels into their cache now, for example while building a container image."""

import argparse
import os
import tempfile
import time

from fastloader.errors import file_errors
from fastloader_kernels.precompile import cache_folder, compile_jobs

_USUAL_DTYPES = ["uint8", "uint16", "uint32", "int32", "int64"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        action="append",
        choices=[*_USUAL_DTYPES, "int8", "int16", "uint64"],
        help=f"compile only for tokens stored in this dtype; may be repeated (default: {', '.join(_USUAL_DTYPES)})",
    )


def run(dtype: list[str] | None) -> None:
    from tqdm import tqdm

    started, folder = time.monotonic(), cache_folder()
    with file_errors(folder, "Set NUMBA_CACHE_DIR to a folder that you can write to."):
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    jobs = compile_jobs(dtype or _USUAL_DTYPES)
    for job in tqdm(jobs, unit="kernel", disable=None, leave=False):
        job()
    print(f"{len(jobs)} kernels are in {folder} ({time.monotonic() - started:.0f} s).")

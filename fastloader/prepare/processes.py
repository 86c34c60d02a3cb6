"""The pool of worker processes for the `prepare` command.

The `prepare` function uses threads by default, because new processes would import the calling script's main module.
"""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any

from fastloader.tokenizers.engine import use_one_thread


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _start_worker() -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os.kill(os.getpid(), signal.SIGKILL)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the caller stops the tasks
    threading.Thread(target=exit_with_parent, daemon=True).start()
    use_one_thread()


class ProcessPool(ProcessPoolExecutor):
    """Starts no process until it gets a task. `prepare` leaves it unused if the input is small."""

    def __init__(self, workers: int) -> None:
        context = multiprocessing.get_context("forkserver")  # a plain fork is not safe after obstore has been used
        context.set_forkserver_preload([__name__, "pyarrow.parquet", "tokenizers", "jinja2.sandbox"])
        super().__init__(workers, context, _start_worker)

    def submit(self, *args: Any, **options: Any) -> "Future[Any]":
        try:
            return super().submit(*args, **options)
        except (EOFError, ConnectionError) as error:  # the fork server died before it had started a worker
            raise BrokenExecutor from error

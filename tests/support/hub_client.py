"""Runs the Hugging Face clients in a subprocess that can reach only the loopback Hub.

They read their endpoint when they are imported, so they cannot run in the tests' own process.
"""

import os
import sys
import time
from unittest import mock

from fastloader.io.hub import requests

LOG_IN = "hf auth login", "HF_TOKEN"


def start_client(environment):
    assert "huggingface_hub" not in sys.modules
    os.environ.clear()
    os.environ.update(environment)

    def only_loopback(event, arguments):
        if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
            raise SystemExit(f"Looked up {arguments[0]}")  # the libraries would swallow an Exception

    sys.addaudithook(only_loopback)


def call(function, arguments, environment):
    """Returns the result and the waits between attempts, which pass on a fake clock."""
    waits = []
    clock = mock.Mock(sleep=waits.append, monotonic=lambda: sum(waits), time=time.time)
    with mock.patch.dict(os.environ, environment), mock.patch.object(requests, "time", clock):
        try:
            return function(*arguments), waits
        except Exception as error:
            return error, waits


class Client:
    """Calls a function in the subprocess. Keywords are environment variables."""

    def __init__(self, pool):
        self._pool = pool

    def __call__(self, function, *arguments, **environment):
        result, self.waits = self._pool.submit(call, function, arguments, environment).result(60)
        if isinstance(result, Exception):
            raise result
        return result

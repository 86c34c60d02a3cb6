"""Starts and controls an object store on loopback, for tests and benchmarks. The file `root/BUCKET/KEY` is an object.

The server is `object_server_process.py`. It runs in a separate process and takes commands on stdin, so control traffic
is never delayed, counted or faulted, and the server exits with its parent. Files may be added or replaced at any time.
"""

import base64
import contextlib
import json
import os
import re
import subprocess
import sys
import threading

SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "object_server_process.py")
ACCESS_KEY_ID = "loopbackkeyid"  # also the Azure account name and the GCS bearer token
SECRET_ACCESS_KEY = "loopbacksecret"
FAULTS = "503", "cut", "stall"
OUTAGES = None, "503", "stall", "reset"
DEFAULTS = {
    "delay": 0.0,
    "faults": {},
    "outage": None,
    "denied": None,
    "private": False,
    "hide_missing": False,
    "etags": True,
    "ranges": True,
    "times": True,
    "error": None,
    "region": None,
    "no_bulk_delete": None,
    "gzipped": None,
    "extra_keys": [],
    "log": False,
}


def clean_environment(environ):
    """Removes cloud and proxy variables from a mapping, in place, and returns it.

    obstore ignores AWS_EC2_METADATA_DISABLED, so every store still needs an endpoint and static keys.
    """
    for name in list(environ):
        if name.upper().startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.upper().endswith("_PROXY"):
            del environ[name]
    environ["AWS_EC2_METADATA_DISABLED"] = "true"
    return environ


class ObjectServer:
    """Starts the server. `options`, `gcs_options` and `azure_options` are keywords for obstore's three stores."""

    def __init__(self, root, delay=0.0):
        self.root, self._defaults, self._lock = root, {**DEFAULTS, "delay": delay}, threading.Lock()
        command = [sys.executable, "-I", "-S", SCRIPT, os.path.abspath(root), ACCESS_KEY_ID]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.endpoint = f"http://127.0.0.1:{self._receive()}"
        self.options = {
            "endpoint": self.endpoint,
            "access_key_id": ACCESS_KEY_ID,
            "secret_access_key": SECRET_ACCESS_KEY,
            "region": "us-east-1",
        }
        self.gcs_options = {"base_url": self.endpoint, "bearer_token": ACCESS_KEY_ID}
        self.azure_options = {
            "endpoint": self.endpoint,
            "account_name": ACCESS_KEY_ID,
            "account_key": base64.b64encode(SECRET_ACCESS_KEY.encode()).decode(),
        }
        self.reset()

    def configure(self, **settings):
        """Changes the given settings, for requests that arrive from now on.

        delay: seconds added to each request.
        faults: the probability of "503", of "cut" (half the body, then close) and of "stall" (silence until the
            client hangs up, before the headers or after half the body). Setting it reseeds the generator.
        outage: None, or "503", "stall" or "reset" for every request.
        denied: a regular expression. Keys in which it is found get 403.
        private: unsigned requests get 403.
        hide_missing: missing keys and listings get 403, as from S3 without permission to list.
        etags: if false, replies and listings have no ETag.
        ranges: if false, Range is ignored.
        times: if false, replies have no Last-Modified.
        error: `(status, code)` with which to answer every request.
        region: requests that are not signed for it get 301, with the region in a header.
        no_bulk_delete: the status with which a bulk delete is refused. A missing key then gets 404, as from GCS.
        gzipped: a regular expression for keys that are stored with Content-Encoding: gzip. As from GCS, a client that
            does not accept gzip gets them decompressed, with no length, ETag or range.
        extra_keys: empty objects that only listings show, for keys that cannot be files.
        log: whether to record requests.
        """
        if unknown := settings.keys() - DEFAULTS.keys():
            raise TypeError(f"Unknown settings {sorted(unknown)}. Choose from {list(DEFAULTS)}.")
        if settings.get("outage") not in OUTAGES or set(settings.get("faults") or ()) - set(FAULTS):
            raise ValueError(f"Got {settings}, but faults are {FAULTS} and outages are {OUTAGES}.")
        if settings.get("denied") is not None:
            settings["denied"] = re.compile(settings["denied"]).pattern
        self._call("configure", settings)

    def reset(self):
        """Restores the defaults and the delay given to the constructor, and clears the counts and the log."""
        self.configure(**self._defaults)
        self.clear()

    def counts(self):
        """Returns the counts since the last clear: requests, object bytes sent, and faults (including outages)."""
        return self._call("get_counts")

    def log(self):
        """`(method, key, start, stop)` for each request, faulted ones too. Keys do not include the bucket.

        A listing has the method "LIST" and its prefix as the key. Only a GET that found its bytes has a range.
        """
        return [tuple(entry) for entry in self._call("get_log")]

    def clear(self):
        self._call("clear")

    def close(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _call(self, *command):
        with self._lock:
            print(json.dumps(command), file=self._process.stdin, flush=True)
            return self._receive()

    def _receive(self):
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"The object server exited with status {self._process.wait()}.")
        return json.loads(line)

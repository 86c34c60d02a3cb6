"""Installs other loaders that read from a bucket, and times them against the loopback object server.

Each peer gets a separate virtual environment, and each timing a new process, which runs `bucket_loaders.py`.
"""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import bucket_loaders
from benchmarks.bucket_loaders import BATCH_SIZE, BUCKET, PEERS, SEQ_LEN, PeerError

TIMEOUT_SECONDS = 900


def available(scratch, tokens_path, root):
    """`({name: peer}, {name: why it would not run})`. Environments and shards are made once, and then reused."""
    found, failed = {}, {}
    for name, kind in PEERS.items():
        peer = Peer(kind, scratch, tokens_path, root)
        try:
            peer.install()
            for setting in peer.settings:
                peer.write_shards(setting)
            found[name] = peer
        except PeerError as error:
            failed[name] = str(error)
    return found, failed


def run(command, env=None):
    """Runs a command, and then ends any workers that it left behind."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            outcome = process.wait(TIMEOUT_SECONDS) and f"Exit status {process.returncode}"
        except subprocess.TimeoutExpired:
            outcome = f"Still running after {TIMEOUT_SECONDS} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if outcome:
            log.seek(0)
            raise PeerError(f"{outcome}:\n{log.read()[-2000:].strip()}")


def is_marked(marker, stamp):
    return marker.exists() and marker.read_text() == stamp


class Peer:
    """Installs one peer and runs its `PeerLoader` subclass, `kind`, in new processes."""

    def __init__(self, kind, scratch, tokens_path, root):
        self.scratch, self.tokens_path, self.root = (Path(path).resolve() for path in (scratch, tokens_path, root))
        self.kind, self.name, self.settings = kind, kind.name, list(kind.settings)
        self.version = self.kind.packages[0].partition("==")[2]
        self.venv = self.scratch / "environments" / self.name
        self.python = self.venv / "bin" / "python"

    def throughput(self, server, setting, n_batches):
        """Seconds from opening the dataset to having `n_batches` batches, in a new process with an empty cache."""
        self.write_shards(setting)
        return self._call("time_batches", server, setting, n_batches)

    def resume(self, server, setting, step):
        """Seconds from opening the dataset with the state after `step` batches to having the next batch."""
        self.save_state(server, setting, step)
        return self._call("time_resume", server, setting, str(self._state_path(setting, step)))

    def save_state(self, server, setting, step):
        """Reads `step` batches, once. Call it before `resume` to keep those reads out of the server's counts."""
        self.write_shards(setting)
        if not (path := self._state_path(setting, step)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._call("write_state", server, setting, step, str(path))

    def install(self):
        marker, stamp = self.venv / "installed.json", json.dumps([self.kind.packages, self.kind.requirements])
        if not is_marked(marker, stamp):
            pip = [self.python, "-I", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            run([sys.executable, "-m", "venv", self.venv])
            run([*pip, *self.kind.requirements])
            run([*pip, "--no-deps", *self.kind.packages])
            marker.write_text(stamp)

    def write_shards(self, setting):
        folder = self.root / BUCKET / self.kind.prefix(setting)
        if not is_marked(marker := folder.with_suffix(".written"), self._stamp()):
            marker.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            self._call("write_folder", None, setting, str(folder))
            marker.write_text(self._stamp())

    def _stamp(self):
        info = self.tokens_path.stat()
        return json.dumps([self.kind.packages, str(self.tokens_path), info.st_size, info.st_mtime_ns, SEQ_LEN])

    def _state_path(self, setting, step):
        index = (self.root / BUCKET / self.kind.prefix(setting) / "index.json").read_text()
        key = json.dumps([self._stamp(), index, str(self.scratch), BATCH_SIZE, setting], sort_keys=True)
        return self.scratch / "peer-states" / f"{self.name}-{step}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"

    def _call(self, method, server, *args):
        """Calls a method in the peer's process, whose home, cache and temporary files are in an empty folder.

        The path is always the same, because LitData refuses a state that was saved with another cache path. So
        only one call for each peer and scratch folder can run at a time.
        """
        home = self.scratch / "peer-homes" / self.name
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(parents=True)
        try:
            job = [self.name, str(self.tokens_path), method, args]
            run([self.python, "-I", bucket_loaders.__file__, json.dumps(job)], peer_environment(server, str(home)))
            return json.loads((home / "result.json").read_text())
        finally:
            shutil.rmtree(home, ignore_errors=True)


def peer_environment(server, home):
    """Built from nothing, so that no credentials, proxies or cloud profiles are inherited."""
    # Writing shards needs no server, but a client that a peer makes anyway must still point at loopback.
    unused = {"endpoint": "http://127.0.0.1:1", "access_key_id": "a", "secret_access_key": "a", "region": "us-east-1"}
    options = server.options if server else unused
    return {
        "PATH": os.defpath,
        "HOME": home,
        "TMPDIR": home,
        "AWS_ENDPOINT_URL": options["endpoint"],
        "S3_ENDPOINT_URL": options["endpoint"],
        "AWS_ACCESS_KEY_ID": options["access_key_id"],
        "AWS_SECRET_ACCESS_KEY": options["secret_access_key"],
        "AWS_REGION": options["region"],
        "AWS_DEFAULT_REGION": options["region"],
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_RESPONSE_CHECKSUM_VALIDATION": "when_required",  # saves boto3 a HEAD request before each download
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
        "OMP_NUM_THREADS": "1",
    }

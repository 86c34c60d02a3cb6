"""Reading Mosaic MDS and LitData in place, against our own format and against those libraries' own loaders."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import fastloader as fl
from benchmarks.bucket_loaders import BATCH_SIZE, SEQ_LEN, LitData, Streaming
from benchmarks.bucket_peers import Peer, is_marked, peer_environment
from benchmarks.bucket_peers import run as run_command
from benchmarks.harness import Table, at_least, interleave, per_call

N_TOKENS = 1 << 27  # far beyond the processor's caches
KINDS, WORKERS, ROUNDS = {"Mosaic MDS": Streaming, "LitData": LitData}, (0, 2), 5


def command(peer, *arguments):
    job = json.dumps([peer.name, *arguments], default=str)
    return [peer.python, "-I", Path(__file__).with_name("container_loaders.py"), job]


def written(data, home):
    """Our folder, and each peer with a folder that its own writer filled: with documents, and with windows."""
    corpus, own = fl.open_corpus(data.path, dtype="uint16", eos_id=50256), data.folder / "containers" / "own"
    first = corpus.select(range(max(1, np.searchsorted(corpus.document_offsets, N_TOKENS) - 1)))
    if not (own / "manifest.json").exists() or fl.open_corpus(own).n_tokens != first.n_tokens:
        fl.write_corpus(own, map(first.document, range(first.n_documents)), overwrite=True)
    peers, stamp = {}, (own / "manifest.json").read_text()
    for name, kind in KINDS.items():
        (peer := Peer(kind, data.folder, data.path, data.folder)).install()
        peers[name] = peer, (folder := own.with_name(peer.name))
        if not is_marked(marker := folder / "written", stamp):
            shutil.rmtree(folder, ignore_errors=True)
            run_command(command(peer, own, folder), peer_environment(None, home))
            marker.write_text(stamp)
            os.sync()  # or writing back would compete with the timed reads
    return own, peers


@contextlib.contextmanager
def their_loader(peer, own, folder, workers, home):
    """Yields a function that times the peer's loader, which waits in a process of its own between the rounds."""
    link = Path(home, f"{peer.name}-{workers}")  # Mosaic refuses a folder that another process is reading
    shutil.copytree(folder, link, copy_function=os.link)
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command(peer, own, link, workers), env=peer_environment(None, home), **options) as process:

        def measure():
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        try:
            assert "ready\n" in process.stdout, f"{peer.name} gave no batch"
            yield measure
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)  # so that it frees its shared memory
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def our_loader(sampler):
    take = iter(fl.Loader(sampler, BATCH_SIZE, output="numpy")).__next__
    return lambda: per_call(take)


def run(data):
    with tempfile.TemporaryDirectory(dir=data.folder) as home:
        own, peers = written(data, home)
        paths = {"our format": own} | {name: folder / "documents" for name, (_, folder) in peers.items()}
        samplers = {name: fl.Packed(fl.open_corpus(path), SEQ_LEN, overflow="split") for name, path in paths.items()}
        for sampler in samplers.values():
            np.testing.assert_equal(sampler.rows(range(BATCH_SIZE)), samplers["our format"].rows(range(BATCH_SIZE)))
        packed = interleave({name: our_loader(sampler) for name, sampler in samplers.items()}, lambda own: own())
        rows = [[name, str(timing)] for name, timing in packed.items()]
        yield Table("Packed 64 x 2,048 from documents in place", ["files", "time a batch"], rows)

        header = ["files", "fastloader", *(f"their loader, {workers} workers" for workers in WORKERS)]
        table, speedups = Table("Windows of 64 x 2,048 from the same files: time a batch", header), {}
        for name, (peer, folder) in peers.items():
            with contextlib.ExitStack() as stack:
                loaders = {"ours": our_loader(fl.Windows(fl.open_corpus(folder / "windows"), SEQ_LEN))}
                for workers in WORKERS:
                    loaders[workers] = stack.enter_context(their_loader(peer, own, folder / "windows", workers, home))
                ours, *theirs = interleave(loaders, lambda own: own(), ROUNDS).values()
            table.rows.append([f"{name} ({peer.name} {peer.version})", *map(str, [ours, *theirs])])
            speedups[name] = min(timing.median for timing in theirs) / ours.median
    yield table
    for name in peers:
        share = packed["our format"].median / packed[name].median
        yield at_least(f"Packed from {name} in place, against our own format", 0.7, share, "%")
        yield at_least(f"Windows from {name} in place, against its own loader", 5, speedups[name])

"""`check_hosts`, on threads that stand for hosts and on real processes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import fastloader as fl
from helpers import (
    finish,
    free_port,
    prepare_bytes,
    refuses,
    start_python,
)
from small_runs import SOME, corpus_of, loader_of, nested


def test_check_hosts_reaches_the_processes_of_a_pod_without_jax_distributed(monkeypatch):
    """Two threads stand for the hosts. They meet at a barrier, in place of JAX's collective."""
    barrier, sent, host = threading.Barrier(2, timeout=30), {}, threading.local()

    def allgather(array):
        sent[host.number] = array
        barrier.wait()
        gathered = np.stack([sent[0], sent[1]])
        barrier.wait()
        return gathered

    def check(number):
        host.number = number
        with refuses(ValueError, "seed is 0 on host 0, but 1 on host 1"):
            loaders[number].check_hosts()

    loaders = [loader_of(fl.Packed(corpus_of(SOME), 8, seed=seed)) for seed in range(2)]
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: host.number)
    monkeypatch.setattr("jax.experimental.multihost_utils.process_allgather", allgather)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, range(2)))


HOST = """
    import json, sys, jax, numpy as np
    me, address, folder = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}", sys.argv[3]
    jax.distributed.initialize(address, 2, me, coordinator_bind_address=address, cluster_detection_method="deactivate")
    import fastloader as fl

    def check(path="plain", seed=0, later=1, excluded=0, size=4, **share):
        rows = fl.Packed(fl.open_corpus(f"{folder}/{path}"), 8, seed=seed)
        mix = fl.Mix({"a": rows, "b": fl.Packed(rows.corpus, 8)}, {0: {"a": 1}, 400: {"a": 1, "b": later}})
        try:
            fl.Loader(fl.Exclude(mix, {"a": [excluded]}, from_row=99), size, output="numpy", **share).check_hosts()
            print(json.dumps(["same"]))
        except fl.FastloaderError as error:
            print(json.dumps([str(error)]))

    for changes in {}, {"path": "sharded"}, {"seed": 1}, {"later": 2}, {"excluded": 1}, {"size": 8}, {"path": "edited"}:
        check(**changes if me else {})
    check(rank=me, world_size=2)
    check(rank=0, world_size=2)
"""


@pytest.mark.slow
def test_check_hosts_on_two_real_processes(tmp_path):
    texts = ["x" * 5000] * 9
    for name in "plain", "sharded", "edited":
        own = [*texts[:4], "x" * 700 + "y" + "x" * 4299, *texts[5:]] if name == "edited" else texts
        prepare_bytes(iter(own), tmp_path / name, val=0, test=0, sharded=name == "sharded")
    env, port = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "GLOO_SOCKET_IFNAME": "lo"}, free_port()
    outputs = [finish(process) for process in [start_python(HOST, i, port, tmp_path, env=env) for i in range(2)]]
    first, second = ([json.loads(line)[0] for line in out.splitlines() if line.startswith('["')] for out in outputs)
    words = (
        "same",
        "same",
        "sources.a.seed is 0 on host 0, but 1 on host 1",
        "weights",
        "excluded",
        "batch_size",
        "checksums",
        "same",
        "rank=1",
    )
    assert first == second and all(word in said for word, said in zip(words, first, strict=True))


def test_check_hosts_does_not_pass_where_it_cannot_reach_the_others():
    loader_of(nested()).check_hosts()
    with refuses(ValueError, "world_size=2", "initialize"):
        loader_of(nested(), rank=0, world_size=2).check_hosts()

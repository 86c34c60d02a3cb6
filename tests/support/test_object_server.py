"""The loopback object store, as obstore sees it."""

import datetime
import http.client
import os
import socket
import time

import obstore
import pytest

from helpers import run_python
from object_server import ObjectServer, clean_environment

errors = obstore.exceptions

CONTENT = os.urandom(3 << 20)
ODD_KEY = "odd/a b+c&é.bin"
MANY = [f"many/{i:04}" for i in range(1100)]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """A server of its own, so that listings hold only these keys."""
    root = tmp_path_factory.mktemp("objects")
    for key in "big", "many.txt", ODD_KEY, *MANY:
        (path := root / "bucket" / key).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(CONTENT if key == "big" else key.encode())
    with ObjectServer(root) as server:
        yield server


@pytest.fixture
def server(running):
    running.reset()
    return running


def connect(server, kind="S3Store", retries=0, timeout="10s", **changes):
    options = {"S3Store": server.options, "GCSStore": server.gcs_options, "AzureStore": server.azure_options}[kind]
    pause = datetime.timedelta(milliseconds=1)
    return getattr(obstore.store, kind)(
        "bucket",
        client_options={"allow_http": True, "timeout": timeout},
        retry_config={
            "max_retries": retries,
            "retry_timeout": datetime.timedelta(seconds=30),
            "backoff": {"init_backoff": pause, "max_backoff": 2 * pause, "base": 2},
        },
        **options | changes,
    )


def read(store, key, **options):
    return bytes(store.get(key, options=options).bytes())


def unsigned(server, path, **headers):
    connection = http.client.HTTPConnection(server.endpoint.removeprefix("http://"), timeout=10)
    try:
        connection.request("GET", path, headers=headers)
        with connection.getresponse() as reply:
            return reply.status, reply.read()
    finally:
        connection.close()


@pytest.mark.parametrize("kind", ["S3Store", "GCSStore", "AzureStore"])
def test_reads_and_lists(server, kind):
    server.configure(private=True)
    store = connect(server, kind)
    assert read(store, "big") == CONTENT
    assert read(store, "big", range=(5, 9), if_match=store.head("big")["e_tag"]) == CONTENT[5:9]
    assert read(store, ODD_KEY) == ODD_KEY.encode()
    assert [entry["path"] for entry in store.list().collect()] == ["big", "many.txt", *MANY, ODD_KEY]
    assert store.list_with_delimiter()["common_prefixes"] == ["many", "odd"]
    assert [entry["path"] for entry in store.list_with_delimiter("many")["objects"]] == MANY
    with pytest.raises(FileNotFoundError):
        store.head("many")


def test_a_replaced_file_has_a_new_etag(server, tmp_path):
    store = connect(server)
    tag = store.head("many.txt")["e_tag"]
    (tmp_path / "new").write_text("many.txt")
    (tmp_path / "new").replace(server.root / "bucket" / "many.txt")
    with pytest.raises(errors.PreconditionError):
        read(store, "many.txt", if_match=tag)


def test_refusals(server):
    with pytest.raises(errors.PermissionDeniedError, match=r"(?s)wrongid.*sometoken"):
        read(connect(server, access_key_id="wrongid", session_token="sometoken"), "big")
    assert b"NoSuchBucket" in unsigned(server, "/other/big")[1]
    assert b"NoSuchKey" in unsigned(server, "/bucket/many/../big")[1]
    assert unsigned(server, "/bucket/many.txt", Range="bytes=8-")[0] == 416
    assert unsigned(server, "/bucket/many.txt", Range="bytes=-3") == (206, b"txt")
    server.configure(denied="^big", hide_missing=True)
    assert [unsigned(server, f"/bucket/{key}")[0] for key in ("big", "absent", "", "many.txt")] == [403, 403, 403, 200]
    server.configure(private=True)
    assert unsigned(server, "/bucket/many.txt")[0] == 403


def test_without_etags_or_ranges(server):
    server.configure(etags=False, ranges=False)
    assert connect(server).head("big")["e_tag"] is None
    assert unsigned(server, "/bucket/many.txt", Range="bytes=0-1") == (200, b"many.txt")


def test_delay_counts_and_log(server):
    server.configure(delay=0.05, log=True)
    store, started = connect(server), time.perf_counter()
    read(store, "big", range=(10, 100_010))
    store.head("big")
    store.list("odd").collect()
    assert time.perf_counter() - started >= 0.15
    assert server.counts() == {"requests": 3, "bytes": 100_000, "faults": 0}
    assert server.log() == [("GET", "big", 10, 100_010), ("HEAD", "big", None, None), ("LIST", "odd/", None, None)]
    server.clear()
    assert (server.counts()["requests"], server.log()) == (0, [])


@pytest.mark.parametrize("fault", ["503", "cut", "stall"])
def test_retries_get_past_faults(server, fault):
    server.configure(faults={fault: 0.5})
    store = connect(server, retries=20, timeout="100ms")
    for _ in range(4):
        assert read(store, "big", range=(0, 100_000)) == CONTENT[:100_000]
    assert server.counts()["faults"] > 0


@pytest.mark.parametrize("outage", ["503", "stall", "reset"])
def test_outages(server, outage):
    server.configure(outage=outage)
    with pytest.raises(errors.GenericError):
        read(connect(server, timeout="100ms"), "big")
    server.configure(outage=None)
    assert read(connect(server), "big") == CONTENT


def test_exits_with_its_parent(tmp_path):
    code = "import os, sys, object_server as s; print(s.ObjectServer(sys.argv[1]).endpoint, flush=True); os._exit(0)"
    # The server shares its parent's stderr, so this returns only when both have exited.
    endpoint = run_python(code, tmp_path)
    with pytest.raises(ConnectionError):
        socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))).close()


def test_clean_environment():
    environ = {"AWS_PROFILE": "a", "GOOGLE_BUCKET": "b", "AZURE_CLIENT_ID": "c", "https_proxy": "d", "HOME": "e"}
    clean_environment(environ)
    assert environ == {"HOME": "e", "AWS_EC2_METADATA_DISABLED": "true"}

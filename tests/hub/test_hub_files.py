"""Tokenizer files and byte ranges from a loopback Hub, with its retries and errors."""

import email.utils
import logging
import time
from unittest import mock

import pytest

from fastloader.io.hub import requests
from fastloader.io.hub.files import PREFIX, HubFile
from fastloader.tokenizers import hub as tokenizer_hub
from file_contract import CONTENT, check_file
from helpers import free_port, refuses
from hub_client import LOG_IN
from hub_server import TOKEN


def fetched(repository, filename="tokenizer.json"):
    path = tokenizer_hub.fetch(repository, filename)
    return path and path.read_text()


def test_a_revision_is_pinned_online_and_in_the_cache(hub, client, name):
    first = hub.commit(name, {"tokenizer.json": "first"})
    expected = {f"{name}@{first}": "first", name: "main"}
    for ref in "main", "v1.0", "feature/x", "refs/pr/1":
        hub.commit(name, {"tokenizer.json": ref}, ref=ref)
        expected[f"{name}@{ref}"] = ref
    for _ in "online", "cached":
        hub.reset()
        assert {address: client(fetched, address) for address in expected} == expected
        assert [client(fetched, address, "absent.json") for address in expected] == [None] * len(expected)
    assert hub.requests == []
    with refuses(FileNotFoundError, "revision 'v2' does not exist"):
        client(fetched, f"{name}@v2")
    for revision in "", "../main":
        with refuses(ValueError, "no valid revision"):
            client(fetched, f"{name}@{revision}")


@pytest.mark.parametrize(("method", "after"), [("HEAD", 0), ("HEAD", 1), ("GET", 0)])
def test_every_request_of_a_download_is_retried_within_the_bound(hub, client, name, method, after):
    hub.commit(name, {"tokenizer.json": "a", "other.json": "b"})
    hub.fail(429, method=method, after=after, headers={"Retry-After": 7})
    hub.fail(503, method=method, after=after)
    assert client(fetched, name) == "a" and client.waits[0] == 7 and len(client.waits) == 2
    hub.fail(429, method=method, after=after, headers={"Retry-After": 3000})
    with refuses(FileNotFoundError, "HTTP 429", "in 3000 seconds", *LOG_IN):
        client(fetched, name, "other.json")
    assert client.waits == []


def test_a_dropped_download_is_completed(hub, client, name):
    hub.commit(name, {"tokenizer.json": "0123456789"})
    hub.fail("drop", method="GET")
    assert client(fetched, name) == "0123456789"


def test_an_outage_is_given_up_at_the_bound(hub, client, name):
    hub.commit(name, {"tokenizer.json": "a"})
    hub.fail(502, times=100)
    with refuses(FileNotFoundError, "HTTP 502", "again later"):
        client(fetched, name)
    assert sum(client.waits) == pytest.approx(requests.RETRY_SECONDS) and len(hub.requests) < 12


def test_a_wait_may_be_a_date_or_a_rate_limit(hub, client, name):
    hub.commit(name, {"tokenizer.json": "a"})
    hub.fail(503, headers={"Retry-After": "soon"})
    hub.fail(429, headers={"RateLimit": '"resolvers";r=0;t=4'})
    hub.fail(503, headers={"Retry-After": email.utils.formatdate(time.time() + 24, usegmt=True)})
    assert client(fetched, name) == "a"
    assert client.waits[0] <= 0.5 and client.waits[1] == 4 and 5 < client.waits[2] <= 24


def fetched_from(endpoint, repository):
    with mock.patch("huggingface_hub.hf_hub_url", return_value=f"{endpoint}/{repository}/resolve/main/tokenizer.json"):
        return fetched(repository)


def test_no_network_is_not_retried(client):
    with refuses(FileNotFoundError, "--tokenizer bytes"):
        client(fetched_from, f"http://127.0.0.1:{free_port()}", "acme/unreachable")
    assert client.waits == []


def status_of(url):
    from huggingface_hub import get_session

    return get_session().get(url).status_code


def test_other_users_of_the_client_still_see_failed_responses(hub, client, name):
    hub.commit(name, {"tokenizer.json": "a"})
    client(fetched, name)
    hub.fail(503)
    assert client(status_of, hub.endpoint) == 503


@pytest.mark.parametrize("kind", ["gated", "private"])
def test_a_closed_model_says_to_log_in(hub, client, name, kind):
    hub.commit(name, {"tokenizer.json": "a"}, **{kind: True})
    for token in "", "hf_other":
        with refuses(FileNotFoundError, kind, "terms", f"{hub.endpoint}/{name}", *LOG_IN):
            client(fetched, name, HF_TOKEN=token)
        assert client.waits == []
    hub.fail(403)
    with refuses(FileNotFoundError, "HTTP 403", *LOG_IN):
        client(fetched, name, HF_TOKEN=TOKEN)
    assert client(fetched, name, HF_TOKEN=TOKEN) == "a"


@pytest.mark.parametrize("path", ["a b/c@d#%20.jsonl", "redirected.parquet"])
def test_a_file_is_read_by_range(hub, client, name, path):
    sha = hub.commit(f"datasets/{name}", {path: "0123456789"}, gated=True)
    file = HubFile(f"{PREFIX}{name}@{sha}/{path}", 10)

    def read(offset, size, file=file):
        return client(file.read, offset, size, HF_TOKEN=TOKEN)

    assert [read(2, 3), read(10, 1), read(3, 0)] == [b"234", b"", b""]
    assert [(r.method, r.range) for r in hub.requests if "/cdn/" not in r.path] == [("GET", "bytes=2-4")]
    for fault in 429, 500, "drop", "whole":
        hub.fail(fault, path="/cdn/" if path.endswith(".parquet") else "")
    assert read(6, 100) == b"6789"
    assert len(client.waits) in (2, 3)  # an older huggingface_hub waits out a 429 itself when it asks for the link
    hub.fail(403, path="/cdn/")  # the link expires
    with refuses(PermissionError, file.address, "gated", *LOG_IN):
        client(file.read, 0, 1)
    hub.reset()
    with refuses(OSError, "11 bytes"):
        read(0, 1, HubFile(file.address, 11))
    with refuses(ValueError, "offset", "-1"):
        read(-1, 1)


def logged(function, *arguments):
    with mock.patch.object(logging.getLogger("fastloader"), "warning") as warning:
        return function(*arguments), [call.args[0] % call.args[1:] for call in warning.call_args_list]


@pytest.mark.parametrize("headers", [{"Retry-After": 200}, {"RateLimit": '"resolvers";r=0;t=200'}])
def test_a_rate_limit_is_waited_out_and_logged(hub, client, name, headers):
    sha = hub.commit(f"datasets/{name}", {"a.jsonl": "0123"})
    file = HubFile(f"{PREFIX}{name}@{sha}/a.jsonl", 4)
    hub.fail(429, times=2, headers=headers)
    hub.fail(503)
    data, warnings = client(logged, file.read)
    assert data == b"0123" and client.waits[:2] == [200, 200] and "Waiting 200 seconds" in warnings[1]
    hub.fail(429, times=100, headers=headers)
    with refuses(OSError, "HTTP 429", "in 200 seconds"):
        client(file.read)
    assert sum(client.waits) == 800


def each_byte(file):
    return b"".join(file.read(i, 1) for i in range(file.size))


def test_a_large_file_costs_two_of_the_requests_that_the_hub_counts(hub, client, name):
    sha = hub.commit(f"datasets/{name}", {"a.parquet": "0123456789"}, gated=True)
    file = HubFile(f"{PREFIX}{name}@{sha}/a.parquet", 10)
    assert client(each_byte, file, HF_TOKEN=TOKEN) == b"0123456789"
    assert len(hub.requests) == 12 and sum("/resolve/" in request.path for request in hub.requests) == 2
    hub.fail(403, path="/cdn/")  # the link expires
    assert client(each_byte, file, HF_TOKEN=TOKEN) == b"0123456789"


def test_a_hub_file_is_read_like_any_other(hub, client, name):
    sha = hub.commit(f"datasets/{name}", {"a.bin": CONTENT})
    client(check_file, HubFile(f"{PREFIX}{name}@{sha}/a.bin", len(CONTENT)))

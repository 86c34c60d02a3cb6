"""A loopback imitation of the Hugging Face Hub, with revisions, ranges, gating, faults and a request log.

    with HubServer() as hub:
        hub.commit("datasets/acme/stories", {"train.jsonl": '{"text": "a"}'})
        subprocess.run([...], env=hub.environment(tmp_path))

The clients read their environment when they are imported, so they must run in another process.
"""

import collections
import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from object_server import clean_environment

TOKEN = "hf_loopback"  # may read every repository
PAGE = 1000  # entries in one page of a listing

Request = collections.namedtuple("Request", "method path range")

_API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/(revision|tree|paths-info|auth-check)(?:/([^/]+)/?(.*))?)?")
_RESOLVE = re.compile(r"/((?:datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)  # sha: {path: bytes}
    refs: dict = field(default_factory=dict)  # branch, tag or refs/pr/N: sha
    gated: bool = False
    private: bool = False


class HubServer:
    """`repositories` is keyed by `owner/name` for models and `datasets/owner/name` for datasets."""

    def __init__(self):
        self.repositories, self.requests, self.blobs = {}, [], {}
        self._faults, self._lock = [], threading.Lock()
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.endpoint, self.cdn = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def environment(self, home, token=None):
        """Returns a whole environment for a subprocess that uses this server, with its caches under `home`.

        No variable switches off the dataset viewer, at datasets-server.<endpoint's host>. `datasets` asks it only if
        the revision is None or "main", and `open_dataset` always passes a commit. A test that calls `datasets` itself
        must do the same, or set `datasets.config.USE_PARQUET_EXPORT = False`.
        """
        theirs = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_")
        environment = clean_environment({k: v for k, v in os.environ.items() if not k.startswith(theirs)})
        return environment | {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(home),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # the counter is on S3, whatever the endpoint
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
            **({"HF_TOKEN": token} if token else {}),
        }

    def commit(self, name, files, *, ref="main", gated=False, private=False):
        """Points `ref` at a new commit of exactly `files`, which maps paths to text or bytes. Returns its sha."""
        repository = self.repositories.setdefault(name, Repository())
        repository.gated, repository.private = gated, private
        sha = repository.refs[ref] = _sha(f"{name} {len(repository.commits)}".encode())
        repository.commits[sha] = {k: v.encode() if isinstance(v, str) else v for k, v in files.items()}
        return sha

    def fail(self, fault, *, times=1, after=0, method=None, path="", headers=None):
        """Spoils `times` requests that have this method and contain `path`, once `after` of them have succeeded.

        `fault` is an HTTP status, "drop" (close halfway through the body), or "whole" (ignore the range).
        """
        with self._lock:
            self._faults.append((method, path, iter([None] * after + [(fault, headers or {})] * times)))

    def reset(self):
        """Clears the faults and the log."""
        with self._lock:
            self._faults.clear()
            self.requests.clear()

    def receive(self, request):
        """Logs a request, and returns its fault and that fault's headers."""
        with self._lock:
            self.requests.append(request)
            for method, path, faults in self._faults:
                if method in (None, request.method) and path in request.path and (fault := next(faults, None)):
                    return fault
        return None, {}


def _sha(data):
    return hashlib.sha1(data).hexdigest()


def _entries(files):
    """Describes every file and folder, by path."""
    entries = {}
    for path, data in files.items():
        entries[path] = {"type": "file", "path": path, "size": len(data), "oid": _sha(data)}
        while path := path.rpartition("/")[0]:
            entries[path] = {"type": "directory", "path": path, "size": 0, "oid": _sha(path.encode())}
    return dict(sorted(entries.items()))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        self.fault, headers = hub.receive(Request(self.command, unquote(url.path), self.headers["Range"]))
        if isinstance(self.fault, int):
            return self.reply(self.fault, headers=headers)
        if url.path in hub.blobs:
            if self.headers["Authorization"] or unquote(url.query) not in ("", self.headers["Range"]):
                return self.reply(403)
            return self.send_file(hub.blobs[url.path], {})
        if match := _RESOLVE.fullmatch(url.path):
            action, (name, revision, path) = "resolve", match.groups()
        elif match := _API.fullmatch(url.path):
            kind, name, action, revision, path = match.groups()
            name = f"datasets/{name}" if kind == "dataset" else name
        else:
            return self.reply(404)
        revision, path = unquote(revision or "main"), unquote(path or "")

        repository, token = hub.repositories.get(name), self.headers["Authorization"]
        allowed = token == f"Bearer {TOKEN}"
        if repository is None or (repository.private and not allowed):
            return self.refuse(404 if token else 401, "RepoNotFound")
        # As on the Hub, anyone may list a gated repository and read its card.
        if repository.gated and not allowed and action in ("resolve", "auth-check") and path != "README.md":
            return self.refuse(403 if token else 401, "GatedRepo")
        if (sha := repository.refs.get(revision, revision)) not in repository.commits:
            return self.refuse(404, "RevisionNotFound")
        files = repository.commits[sha]
        if action == "resolve":
            return self.resolve(sha, path, files.get(path))
        if action == "tree":
            return self.list_tree(_entries(files), path, url)
        if action == "paths-info":
            return self.send_json([entry for path, entry in _entries(files).items() if path in form["paths"]])
        return self.send_json({"id": name.removeprefix("datasets/"), "sha": sha})

    do_HEAD = do_POST = do_GET

    def resolve(self, sha, path, data):
        headers = {"X-Repo-Commit": sha}
        if data is None:
            return self.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if not path.endswith(".parquet"):
            return self.send_file(data, headers | {"ETag": f'"{_sha(data)}"'})
        # The Hub redirects large files to a CDN. The link takes no token, and only the range that was asked for.
        self.server.hub.blobs[blob := f"/cdn/{_sha(data)}"] = data
        linked = {"X-Linked-ETag": f'"{_sha(data)}"', "X-Linked-Size": len(data)}
        link = f"{self.server.hub.cdn}{blob}?{self.headers['Range'] or ''}"
        return self.reply(302, headers=headers | linked | {"Location": link})

    def list_tree(self, entries, folder, url):
        if folder and entries.get(folder, {}).get("type") != "directory":
            return self.refuse(404, "EntryNotFound")
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        prefix, recursive = folder and f"{folder}/", query.get("recursive", "").lower() in ("true", "1")
        found = [e for p, e in entries.items() if p.startswith(prefix) and (recursive or "/" not in p[len(prefix) :])]
        stop = int(query.get("cursor", 0)) + PAGE
        link = f'<{self.server.hub.endpoint}{url.path}?{urlencode(query | {"cursor": stop})}>; rel="next"'
        return self.send_json(found[stop - PAGE : stop], {"Link": link} if stop < len(found) else {})

    def send_file(self, data, headers):
        if self.fault == "whole" or not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            return self.reply(200, data, headers)
        start, last = int(match[1]), min(int(match[2] or len(data)), len(data) - 1)
        if start > last:
            return self.reply(416)
        return self.reply(206, data[start : last + 1], headers | {"Content-Range": f"bytes {start}-{last}/{len(data)}"})

    def send_json(self, value, headers=None):
        self.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})})

    def refuse(self, status, code):
        self.reply(status, headers={"X-Error-Code": code})

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.fault == "drop":
            body, self.close_connection = body[: len(body) // 2], True
        if self.command != "HEAD":
            self.wfile.write(body)

"""The process behind `ObjectServer`, which starts it as `python -I -S object_server_process.py ROOT ACCESS_KEY_ID`.

With those flags, it can import only the standard library. It prints its port, and then answers one JSON command for
each line of stdin. The first command must supply every setting.

It speaks path-style S3 without multipart uploads, and as much of GCS's XML API and of Azure's Blob API as obstore
needs for reading. `/latest/` is the metadata service of a machine with no role, and `/signed/` redirects to a link
that allows only GET. A reply is decided, counted and logged when its request arrives, and sent after the delay.
"""

import asyncio
import base64
import contextlib
import dataclasses
import email.utils
import gzip
import heapq
import http
import itertools
import json
import os
import random
import re
import resource
import socket
import stat
import struct
import sys
import time
import types
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape, unescape

PAGE_KEYS = 1000
SENDFILE_MIN_BYTES = 1 << 15


@dataclasses.dataclass
class Reply:
    """The body is `text`, or the bytes from `start` to `stop` of the open file `fd`."""

    status: int
    headers: dict = dataclasses.field(default_factory=dict)
    text: bytes = b""
    fd: int | None = None
    start: int = 0
    stop: int = 0
    has_length: bool = True

    @property
    def length(self):
        return len(self.text) + self.stop - self.start

    def head(self):
        lines = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        phrase = http.HTTPStatus(self.status).phrase
        length = f"Content-Length: {self.length}\r\n" * self.has_length
        return f"HTTP/1.1 {self.status} {phrase}\r\n{lines}{length}\r\n".encode()

    def close(self):
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None


def elements(**values):
    """XML elements for the values that are not None. An underscore in a name stands for a hyphen."""
    pairs = ((name.replace("_", "-"), value) for name, value in values.items() if value is not None)
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in pairs)


def xml_reply(status, tag, content):
    text = f'<?xml version="1.0" encoding="UTF-8"?>\n<{tag}>{content}</{tag}>'
    return Reply(status, {"Content-Type": "application/xml"}, text.encode(errors="replace"))


def error(status, code, message, **details):
    return xml_reply(status, "Error", elements(Code=code, Message=message, **details))


def access_denied():
    return error(403, "AccessDenied", "Access Denied")


def etag(info):
    return f'"{info.st_ino:x}-{info.st_size:x}-{info.st_mtime_ns:x}"'


def http_date(info):
    return email.utils.formatdate(info.st_mtime_ns // 10**9, usegmt=True)


def preconditions_hold(headers, info):
    if "if-match" in headers:
        return any(tag.strip(' "') in ("*", etag(info).strip('"')) for tag in headers["if-match"].split(","))
    date = email.utils.parsedate_tz(headers.get("if-unmodified-since"))
    return date is None or info.st_mtime_ns // 10**9 <= email.utils.mktime_tz(date)


def parse_range(header, size):
    """`(start, stop)`, cut to the size. None for a malformed header or several ranges, which S3 ignores."""
    if match := re.fullmatch(r"bytes=-(\d+)", header):
        return max(size - int(match[1]), 0), size
    if match := re.fullmatch(r"bytes=(\d+)-", header):
        return int(match[1]), size
    if (match := re.fullmatch(r"bytes=(\d+)-(\d+)", header)) and int(match[1]) <= int(match[2]):
        return int(match[1]), min(int(match[2]) + 1, size)
    return None


def walk(folder, prefix, after, parent=""):
    """`(key, stat result)` in key order, for the keys that start with `prefix` and sort after `after`."""
    try:
        with os.scandir(folder) as entries:
            children = sorted((parent + entry.name + "/" * entry.is_dir(), entry.path) for entry in entries)
    except OSError:  # removed meanwhile
        return
    for key, path in children:
        if key.endswith("/"):
            if (key.startswith(prefix) or prefix.startswith(key)) and key >= after[: len(key)]:
                yield from walk(path, prefix, after, key)
        elif key.startswith(prefix) and key > after:
            with contextlib.suppress(OSError):
                yield key, os.stat(path)


def list_names(folder, prefix, delimiter, after, extra_keys):
    """Like `walk`, but keys with a delimiter after the prefix collapse into one `(common prefix, None)`."""
    empty = types.SimpleNamespace(st_ino=0, st_size=0, st_mtime_ns=10**18)
    last, extra = after, [(key, empty) for key in sorted(extra_keys) if key.startswith(prefix) and key > after]
    for key, info in heapq.merge(walk(folder, prefix, after), extra, key=lambda entry: entry[0]):
        if not delimiter or (at := key.find(delimiter, len(prefix))) < 0:
            yield key, info
        elif (common := key[: at + len(delimiter)]) != last:
            last = common
            yield common, None


def list_page(folder, query, token, size, extra_keys):
    """The entries of one page, and the token of the next page or None."""
    after = base64.urlsafe_b64decode(token).decode() if token else query.get("start-after", "")
    size = max(1, min(int(size or PAGE_KEYS), PAGE_KEYS))
    names = list_names(folder, query.get("prefix", ""), query.get("delimiter"), after, extra_keys)
    page = list(itertools.islice(names, size + 1))
    return page[:size], base64.urlsafe_b64encode(page[size - 1][0].encode()).decode() if len(page) > size else None


class Store:
    """Turns requests into replies, and keeps the settings, the counts and the log."""

    def __init__(self, root, access_key_id):
        self.root, self.access_key_id, self.settings = root, access_key_id, {}
        self.clear()

    def configure(self, settings):
        self.settings.update(settings)
        if "faults" in settings:
            self.random = random.Random(0)

    def clear(self):
        # New objects, so that replies still in flight add to the old counts.
        self.counts, self.log = {"requests": 0, "bytes": 0, "faults": 0}, []

    def get_counts(self):
        return self.counts

    def get_log(self):
        return self.log

    def draw_fault(self):
        if self.settings["outage"] or not self.settings["faults"]:
            return self.settings["outage"]
        number = self.random.random()
        for fault, probability in sorted(self.settings["faults"].items()):
            if (number := number - probability) < 0:
                return "stall in body" if fault == "stall" and self.random.random() < 0.5 else fault
        return None

    def answer(self, method, target, headers, body):
        """The reply, and the fault to apply to it or None."""
        path, _, query = target.partition("?")
        if "authorization" not in headers:  # to a web server, an encoded slash is part of a name: "|" on the disk
            path = path.replace("%2F", "|")
        bucket, _, key = unquote(path).removeprefix("/").partition("/")
        query = dict(parse_qsl(query, keep_blank_values=True)) if query else {}
        reply = self.check_credentials(headers) or self.route(method, bucket, key, query, headers, body)
        if self.settings["log"]:
            span = (reply.start, reply.stop) if method == "GET" and reply.fd is not None else (None, None)
            what = ("LIST", query.get("prefix", "")) if method == "GET" and not key else (method, key)
            self.log.append((*what, *span))
        fault = self.draw_fault()
        self.counts["requests"] += 1
        self.counts["faults"] += fault is not None
        if fault == "503":
            reply.close()
            return error(503, "SlowDown", "Please reduce your request rate."), None
        return reply, fault

    def check_credentials(self, headers):
        """An error reply, or None. Signatures are not checked."""
        match = re.search(r"(?:Credential=|^AWS |^SharedKey |^Bearer )([^/:]*)", headers.get("authorization", ""))
        if not match:
            return access_denied() if self.settings["private"] else None
        if match[1] == self.access_key_id:
            return None
        message = "The AWS Access Key Id you provided does not exist in our records."
        return error(
            403, "InvalidAccessKeyId", message, AWSAccessKeyId=match[1], Token_0=headers.get("x-amz-security-token")
        )

    def route(self, method, bucket, key, query, headers, body):
        folder, region = f"{self.root}/{bucket}", self.settings["region"]
        if bucket == "latest":
            return Reply(200, text=b"token") if method == "PUT" else Reply(404)
        if bucket == "signed":
            return Reply(302, {"Location": f"/{quote(key)}?signed-for=GET"})
        if query.get("signed-for", method) != method:
            return error(403, "SignatureDoesNotMatch", "The signature is for another method.")
        if self.settings["error"]:
            return error(*self.settings["error"], "As configured.")
        if region and f"/{region}/s3/" not in headers.get("authorization", ""):
            reply = error(301, "PermanentRedirect", "Use the bucket's own endpoint.")
            reply.headers["x-amz-bucket-region"] = region
            return reply
        if bucket in ("", ".", "..") or not os.path.isdir(folder):
            return error(404, "NoSuchBucket", "The specified bucket does not exist", BucketName=bucket)
        if method not in ("GET", "HEAD"):
            return self.change(method, folder, key, query, body)
        if key:
            return self.read(folder, key, headers)
        if self.settings["hide_missing"]:
            return access_denied()
        try:
            return self.list_azure(folder, query) if query.get("comp") == "list" else self.list_s3(folder, query)
        except ValueError:
            return error(400, "InvalidArgument", "The continuation token or the page size is incorrect.")

    def change(self, method, folder, key, query, body):
        deletes = method == "DELETE" or (method == "POST" and "delete" in query)
        if not deletes and (method != "PUT" or query):
            return error(405, "MethodNotAllowed", "This store takes only whole objects.")
        if (status := self.settings["no_bulk_delete"]) and method == "POST":
            return error(status, "NotImplemented", "This store deletes one object at a time.")
        if status and deletes and not os.path.exists(f"{folder}/{key}"):
            return error(404, "NoSuchKey", "The specified key does not exist.")
        keys = [key] if key else [unescape(name) for name in re.findall("<Key>(.*?)</Key>", body.decode())]
        denied = self.settings["denied"]
        if any({"", ".", ".."} & set(name.split("/")) or (denied and re.search(denied, name)) for name in keys):
            return access_denied()
        if not deletes:
            os.makedirs(os.path.dirname(path := f"{folder}/{key}"), exist_ok=True)
            with open(draft := f"{self.root}/.upload", "wb") as file:
                file.write(body)
            os.replace(draft, path)
            return Reply(200, {"ETag": etag(os.stat(path))})
        for name in keys:
            with contextlib.suppress(OSError):
                os.unlink(f"{folder}/{name}")
                while name := os.path.dirname(name):  # a folder exists only while it holds an object
                    os.rmdir(f"{folder}/{name}")
        deleted = "".join(f"<Deleted>{elements(Key=name)}</Deleted>" for name in keys)
        return Reply(204) if key else xml_reply(200, "DeleteResult", deleted)

    def read(self, folder, key, headers):
        if self.settings["denied"] is not None and re.search(self.settings["denied"], key):
            return access_denied()
        path = f"{folder}/{key}"
        try:
            is_object = {"", ".", ".."}.isdisjoint(key.split("/")) and stat.S_ISREG(os.stat(path).st_mode)
            fd = os.open(path, os.O_RDONLY) if is_object else None
        except (OSError, ValueError):
            fd = None
        if fd is None and key in self.settings["extra_keys"]:
            return Reply(200, {"ETag": '"empty"'})
        if fd is None:
            missing = error(404, "NoSuchKey", "The specified key does not exist.", Key=key)
            return access_denied() if self.settings["hide_missing"] else missing
        info = os.fstat(fd)  # of the open file, so the ETag and the bytes agree even if the path is replaced
        reply = Reply(200, {"Content-Type": "application/octet-stream"}, fd=fd, stop=info.st_size)
        if self.settings["times"]:
            reply.headers["Last-Modified"] = http_date(info)
        if self.settings["gzipped"] and re.search(self.settings["gzipped"], key):
            if "gzip" not in headers.get("accept-encoding", ""):
                with open(fd, "rb") as file:
                    return Reply(200, reply.headers, gzip.decompress(file.read()), has_length=False)
            reply.headers["Content-Encoding"] = "gzip"
        if self.settings["etags"]:
            reply.headers["ETag"] = etag(info)
        if not preconditions_hold(headers, info):
            reply.close()
            return error(412, "PreconditionFailed", "At least one of the pre-conditions you specified did not hold")
        if self.settings["ranges"]:
            reply.headers["Accept-Ranges"] = "bytes"
            if span := parse_range(headers.get("range", ""), info.st_size):
                reply.status, reply.start, reply.stop = 206, *span
                reply.headers["Content-Range"] = f"bytes {reply.start}-{reply.stop - 1}/{info.st_size}"
                if reply.start >= reply.stop:
                    reply.close()
                    message = "The requested range is not satisfiable"
                    return error(416, "InvalidRange", message, ActualObjectSize=info.st_size)
        return reply

    def list_s3(self, folder, query):
        page, token = list_page(
            folder, query, query.get("continuation-token"), query.get("max-keys"), self.settings["extra_keys"]
        )
        encode = quote if query.get("encoding-type") == "url" else str
        objects, prefixes = [], []
        for name, info in page:
            if info is None:
                prefixes.append(f"<CommonPrefixes>{elements(Prefix=encode(name))}</CommonPrefixes>")
            else:
                modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(info.st_mtime_ns // 10**9))
                tag = etag(info) if self.settings["etags"] else None
                fields = elements(Key=encode(name), LastModified=modified, ETag=tag, Size=info.st_size)
                objects.append(f"<Contents>{fields}</Contents>")
        summary = elements(
            Name=os.path.basename(folder),
            Prefix=encode(query.get("prefix", "")),
            EncodingType=query.get("encoding-type"),
            KeyCount=len(page),
            IsTruncated="true" if token else "false",
            NextContinuationToken=token,
        )
        return xml_reply(200, "ListBucketResult", "".join([summary, *objects, *prefixes]))

    def list_azure(self, folder, query):
        page, token = list_page(
            folder, query, query.get("marker"), query.get("maxresults"), self.settings["extra_keys"]
        )
        blobs = []
        for name, info in page:
            if info is None:
                blobs.append(f"<BlobPrefix>{elements(Name=name)}</BlobPrefix>")
            else:
                properties = elements(
                    Last_Modified=http_date(info),
                    # Azure quotes an ETag in a header, but not in a listing.
                    Etag=etag(info).strip('"') if self.settings["etags"] else None,
                    Content_Length=info.st_size,
                    Content_Type="application/octet-stream",
                )
                blobs.append(f"<Blob>{elements(Name=name)}<Properties>{properties}</Properties></Blob>")
        return xml_reply(200, "EnumerationResults", f"<Blobs>{''.join(blobs)}</Blobs>{elements(NextMarker=token)}")


class Connection:
    """Answers one request at a time. It owns its socket, since asyncio's transports need a task for each sendfile."""

    def __init__(self, loop, store, client):
        self.loop, self.store, self.socket = loop, store, client
        self.received, self.reply, self.timer = b"", None, None
        client.setblocking(False)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        loop.add_reader(client.fileno(), self.receive)

    def receive(self):
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self.received += data
            self.start_request()
        else:
            self.close()

    def start_request(self):
        if self.reply or b"\r\n\r\n" not in self.received:
            return
        head, _, rest = self.received.partition(b"\r\n\r\n")
        first, *lines = head.decode(errors="replace").split("\r\n")
        if len(words := first.split(" ")) != 3:
            self.close()
            return
        self.method, target, version = words
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        if len(rest) < (length := int(headers.get("content-length", 0))):
            return
        body, self.received = rest[:length], rest[length:]
        self.reply, self.fault = self.store.answer(self.method, target, headers, body)
        self.counts = self.store.counts
        self.last = version == "HTTP/1.0" or headers.get("connection", "").lower() == "close"
        self.last |= not self.reply.has_length
        if self.last:
            self.reply.headers["Connection"] = "close"
        self.timer = self.loop.call_later(self.store.settings["delay"], self.start_reply)

    def start_reply(self):
        reply = self.reply
        length = 0 if self.method == "HEAD" else reply.length
        if self.fault == "reset":
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close()
        elif self.fault == "stall" or (self.fault and not length):
            self.finish()  # with no body to break, the fault has to come before the headers
        else:
            length = length // 2 if self.fault else length
            self.unsent = reply.head() + reply.text[:length]
            self.position = self.stop = reply.start
            if reply.fd is not None and length >= SENDFILE_MIN_BYTES:
                self.stop += length
            elif reply.fd is not None:
                self.unsent += os.pread(reply.fd, length, reply.start)
                self.counts["bytes"] += length
            self.waiting = False
            self.send()

    def send(self):
        try:
            if self.unsent:
                self.unsent = self.unsent[self.socket.send(self.unsent) :]
            if not self.unsent and self.position < self.stop:
                sent = os.sendfile(self.socket.fileno(), self.reply.fd, self.position, self.stop - self.position)
                if not sent:
                    raise EOFError  # the file was truncated in place
                self.position += sent
                self.counts["bytes"] += sent
        except BlockingIOError:
            pass
        except (OSError, EOFError):
            self.close()
            return
        if not self.unsent and self.position == self.stop:
            if self.waiting:
                self.loop.remove_writer(self.socket.fileno())
            self.finish()
        elif not self.waiting:
            self.waiting = True
            self.loop.add_writer(self.socket.fileno(), self.send)

    def finish(self):
        self.reply.close()
        if self.fault in ("stall", "stall in body"):
            return  # `reply` stays set, so nothing more is answered until the client hangs up
        if self.fault or self.last:
            self.close()
        else:
            self.reply = None
            self.start_request()

    def close(self):
        if self.reply:
            self.timer.cancel()
            self.reply.close()
        self.loop.remove_reader(self.socket.fileno())
        self.loop.remove_writer(self.socket.fileno())
        self.socket.close()


def serve(root, access_key_id):
    with contextlib.suppress(ValueError, OSError):  # each request in flight holds a socket and a file
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    loop, store, parent = asyncio.new_event_loop(), Store(root, access_key_id), os.getppid()
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    listener.setblocking(False)

    def accept():
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while True:
                Connection(loop, store, listener.accept()[0])

    def run_command():
        if line := sys.stdin.readline():
            name, *args = json.loads(line)
            print(json.dumps(getattr(store, name)(*args)), flush=True)
        else:
            loop.stop()

    def watch_parent():
        # A forked child of the parent can keep stdin open after the parent has died.
        if os.getppid() != parent:
            loop.stop()
        loop.call_later(1, watch_parent)

    loop.add_reader(listener.fileno(), accept)
    loop.add_reader(sys.stdin.fileno(), run_command)
    watch_parent()
    print(listener.getsockname()[1], flush=True)
    loop.run_forever()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        serve(*sys.argv[1:])

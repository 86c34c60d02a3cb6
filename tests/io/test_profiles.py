"""AWS profiles, through the real botocore. Every file is the test's own, and every endpoint is on loopback."""

import hashlib
import json
import pickle
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import fastloader as fl
from helpers import Remote, command, refuses, texts_in, write_jsonl
from object_server import ACCESS_KEY_ID

pytestmark = pytest.mark.slow


def in_an_hour():
    return datetime.now(UTC) + timedelta(hours=1)


class Issuer(BaseHTTPRequestHandler):
    """The one call of SSO, and the one of STS, that give keys."""

    def do_GET(self):
        keys = {"accessKeyId": ACCESS_KEY_ID, "secretAccessKey": "s", "sessionToken": "t"}
        self.reply(json.dumps({"roleCredentials": {**keys, "expiration": int(in_an_hour().timestamp() * 1000)}}))

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(
            f"<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{ACCESS_KEY_ID}</AccessKeyId>"
            "<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
            f"<Expiration>{in_an_hour().isoformat()}</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
        )

    def reply(self, text):
        self.server.n_calls += 1
        self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())


@pytest.fixture
def place(server, tmp_path, monkeypatch):
    pytest.importorskip("botocore")
    issuer = HTTPServer(("127.0.0.1", 0), Issuer)
    threading.Thread(target=issuer.serve_forever, args=(0.02,), daemon=True).start()
    address, issuer.n_calls = f"http://127.0.0.1:{issuer.server_port}", 0
    common = f"region = eu-west-3\nendpoint_url = {server.endpoint}"
    (tmp_path / "config").write_text(
        f"[profile sso]\n{common}\nsso_start_url = {address}\nsso_region = eu-west-3\nsso_account_id = 1\n"
        "sso_role_name = reader\n"
        f"[profile role]\n{common}\nrole_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = base\n"
        "[profile base]\naws_access_key_id = base\naws_secret_access_key = s\n"
        f"[profile process]\n{common}\ncredential_process = {sys.executable} -I -S {tmp_path}/keys.py\n"
    )
    for name, value in {
        "HOME": tmp_path,
        "AWS_CONFIG_FILE": tmp_path / "config",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials",
        "BOTO_CONFIG": tmp_path / "boto",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": server.endpoint,
        **{f"AWS_ENDPOINT_URL_{service}": address for service in ("STS", "SSO", "SSO_OIDC")},
    }.items():
        monkeypatch.setenv(name, str(value))
    (cache := tmp_path / ".aws/sso/cache").mkdir(parents=True)
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(cache))  # set on import
    monkeypatch.setattr("fastloader.io.remote.profiles._renewable", {})
    place = Remote(server)
    place.issuer, place.login = issuer, cache / f"{hashlib.sha1(address.encode()).hexdigest()}.json"
    place.login.write_text(json.dumps({"accessToken": "a", "expiresAt": in_an_hour().isoformat()}))
    fl.write_corpus(place.folder / "c", [range(5000)])
    server.configure(private=True, region="eu-west-3")
    yield place
    issuer.shutdown()
    issuer.server_close()


def opened(place, profile):
    return fl.open_corpus(f"{place.url}/c/train", storage_options={"profile": profile})


@pytest.mark.parametrize("profile", ["sso", "role"])
def test_a_profile_gives_keys_a_region_and_an_endpoint(place, profile, monkeypatch):
    assert pickle.loads(pickle.dumps(opened(place, profile))).tokens(4000, 4002).tolist() == [4000, 4001]
    monkeypatch.setenv("AWS_PROFILE", profile)
    for _ in range(2):
        assert opened(place, None).n_tokens == 5000
    assert place.issuer.n_calls == 2  # once for the option, and once for the variable


@pytest.mark.parametrize("flags", [["--storage-option", "profile=sso"], []])
def test_the_command_and_its_workers(place, monkeypatch, flags):
    monkeypatch.setenv("AWS_PROFILE", "base" if flags else "role")
    texts = [f"text {i}" for i in range(20)]
    write_jsonl(place.folder / "a.jsonl", [{"text": text, "padding": " " * (1 << 20)} for text in texts])
    command("prepare", f"{place.url}/a.jsonl", "--out", f"{place.url}/out", "--tokenizer=bytes", "--workers=2", *flags)
    assert texts_in(place.folder / "out") == texts and 1 < place.issuer.n_calls <= 3


def test_keys_are_renewed_during_a_run(place, tmp_path):
    def issue(key):
        expiry = datetime.now(UTC) + timedelta(seconds=90)
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "Expiration": expiry.isoformat()}
        (tmp_path / "keys.py").write_text(f"print({json.dumps(keys)!r})" if key else "raise SystemExit('hunter2')")

    issue(ACCESS_KEY_ID)
    corpus = opened(place, "process")
    for key, word in ("another", "InvalidAccessKeyId"), (None, "get-caller-identity --profile process"):
        issue(key)
        time.sleep(1.1)
        with pytest.raises(PermissionError, match=word) as caught:
            corpus.tokens(4000, 4001)
        assert "hunter2" not in str(caught.value) and not caught.value.__context__
    issue(ACCESS_KEY_ID)
    assert corpus.tokens(4000, 4001).tolist() == [4000]


def test_a_missing_profile_and_an_ended_login(place):
    with refuses(PermissionError, "'typo'", "list-profiles"):
        opened(place, "typo")
    place.login.unlink()
    with refuses(PermissionError, "aws sso login --profile sso"):
        opened(place, "sso")

"""A store's own reason for a refusal, which a HEAD request does not carry."""

import pytest

import fastloader as fl
from helpers import refuses


@pytest.mark.parametrize(("code", "words"), [("InvalidObjectState", "is archived"), ("ExpiredToken", "have expired")])
def test_opening_a_file_gives_the_reason_for_a_403(server, tmp_path, code, words):
    server.configure(error=(403, code))
    with refuses(OSError, words):
        fl.open_corpus("s3://bucket/a.bin", storage_options=server.options)
    with refuses(OSError, words):
        fl.prepare("s3://bucket/a.txt", tmp_path, tokenizer="bytes", storage_options=server.options)

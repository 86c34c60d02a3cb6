"""Local and bucket files implement `File` alike. tests/hub runs the same check on a file of the Hub."""

import pickle

import pytest

from fastloader.io.paths import file_at, listed_file, parse_path
from file_contract import CONTENT, check_file
from helpers import refuses


@pytest.fixture(params=["disk", "bucket"])
def path(request, remote):
    (remote.folder / "a.bin").write_bytes(CONTENT)
    remote.upload()
    return parse_path(f"{remote.folder if request.param == 'disk' else remote.url}/a.bin", "path", remote.options)


def test_every_way_to_read(path):
    for file in file_at(path), listed_file(path, len(CONTENT), "checksum"):
        assert file.name == str(path) and file.is_remote == file.name.startswith("s3://")
        check_file(file)


def test_a_pickled_file_is_still_the_version_that_was_listed(path, remote):
    pickled, version = pickle.dumps(file := file_at(path)), repr(file.version)
    (remote.folder / "a.bin").write_bytes(CONTENT + b"more")
    remote.upload()
    with refuses(OSError, path, "changed"):
        pickle.loads(pickled).read()
    with refuses(OSError, path, "changed after it was listed"), pickle.loads(pickled).stream() as stream:
        stream.read()
    assert repr(file_at(pickle.loads(pickle.dumps(path))).version) != version

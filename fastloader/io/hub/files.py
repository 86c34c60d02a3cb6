"""`HubFile`: one file of a dataset on the Hugging Face Hub, read by ranged requests."""

import http.client
import importlib
from dataclasses import dataclass
from typing import Any

from fastloader.errors import StorageError, check_int
from fastloader.io.file import File
from fastloader.io.hub.requests import hub_errors, with_retries

PREFIX = "hf://datasets/"
RESUME = "Run it again to resume."


@dataclass(frozen=True)
class HubFile(File):
    """A file of `size` bytes at `hf://datasets/NAME@COMMIT/PATH`. Reading it does not need `datasets`."""

    address: str
    size: int
    is_remote = True

    @property
    def name(self) -> str:
        return self.address

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        start = check_int("offset", offset, 0)
        stop = self.size if size is None else min(start + check_int("size", size, 0), self.size)
        if start >= stop:
            return b""
        name, _, rest = self.address.removeprefix(PREFIX).partition("@")
        commit, _, path = rest.partition("/")
        action, offline = f"Cannot read {self.address}", f"Check the network. {RESUME}"
        with hub_errors(action, f"datasets/{name}", commit, offline=offline, otherwise=RESUME):
            return with_retries(lambda: self._request(name, commit, path, start, stop))

    def _request(self, name: str, commit: str, path: str, start: int, stop: int) -> bytes:
        # HfFileSystem would first look up the repository and the file, in every worker.
        hub: Any = importlib.import_module("huggingface_hub")
        utils: Any = importlib.import_module("huggingface_hub.utils")
        response = hub.get_session().get(
            hub.hf_hub_url(name, path, repo_type="dataset", revision=commit),
            headers={**utils.build_hf_headers(), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"},
            timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )
        utils.hf_raise_for_status(response)
        data: bytes = response.content
        if response.status_code == 200 and len(data) == self.size:  # a mirror may ignore the range
            return data[start:stop]
        if response.headers.get("Content-Range") != f"bytes {start}-{stop - 1}/{self.size}":
            raise StorageError(
                f"Cannot read {self.address}: the reply is not bytes {start} to {stop} of a file of {self.size} bytes. "
                "Check HF_ENDPOINT and any proxy."
            )
        if len(data) != stop - start:
            raise http.client.IncompleteRead(data, stop - start - len(data))
        return data

"""`HubFile`: one file of a dataset on the Hugging Face Hub, read by ranged requests."""

import http.client
import importlib
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from fastloader.errors import StorageError, check_int
from fastloader.io.file import File
from fastloader.io.hub.requests import hub_errors, with_retries

PREFIX = "hf://datasets/"
RESUME = "Run it again to resume."

# The Hub limits requests for a file's address, but not those for the signed link that it redirects to. So links are
# kept, by address. An empty one means that the file redirects, and that no link has been asked for yet.
_links: dict[str, str] = {}
_MAX_LINKS = 1000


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
        url = hub.hf_hub_url(name, path, repo_type="dataset", revision=commit)
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}

        def get(target: str) -> Any:
            own = utils.build_hf_headers() if target == url else {}  # the token is only for the Hub
            return hub.get_session().get(target, headers=own | headers, timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT)

        if (link := _links.get(self.address)) == "":
            # The link that a ranged request led to may be signed for that range alone.
            link = _links[self.address] = hub.get_hf_file_metadata(url).location
        response = get(link or url)
        if link and 400 <= response.status_code < 500:  # it has expired
            link, response = None, get(url)
        if not link and urlsplit(str(response.url)).netloc != urlsplit(url).netloc:
            if len(_links) >= _MAX_LINKS:
                _links.clear()
            _links[self.address] = ""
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

"""The tokenizer that a corpus records, which may be stored beside it."""

import hashlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from fastloader.corpus.locations import AnyPath
from fastloader.errors import BadValueError, file_errors
from fastloader.tokenizers import Tokenizer, load_tokenizer, tokenizer_from_files

_MAX_LOADED = 4
_loaded: dict[tuple[str, ...], Tokenizer] = {}  # by name and checksums, most recent last
_loading = threading.Lock()  # so that a worker's threads load one copy between them


@dataclass(frozen=True)
class RecordedTokenizer:
    """`vocabulary` is a digest, if one is known. `files` has the SHA-256 of each stored file, by path in `folder`."""

    name: str
    vocabulary: str | None = None
    files: Mapping[str, str] = field(default_factory=dict)
    folder: AnyPath | None = None

    def __str__(self) -> str:
        return repr(self.name) + (f" (vocabulary {self.vocabulary[:8]})" if self.vocabulary else "")

    def same_as(self, other: "RecordedTokenizer") -> bool:
        if self.vocabulary and other.vocabulary:
            return self.vocabulary == other.vocabulary
        return self.name == other.name

    def _read_stored(self) -> Tokenizer | None:
        if self.folder is None or not self.files or not all((self.folder / name).is_file() for name in self.files):
            return None
        contents = {}
        for name, checksum in self.files.items():
            with file_errors(path := self.folder / name):
                data = contents[PurePosixPath(name).name] = path.read_bytes()
            if hashlib.sha256(data).hexdigest() != checksum:
                raise BadValueError(f"{path} does not match its checksum. Copy it again, or pass tokenizer=.")
        return tokenizer_from_files(self.name, contents)

    def load(self, loaded: Tokenizer | None = None) -> Tokenizer:
        """From the stored files or, if they were not copied with the corpus, by name.

        A caller that has the tokenizer can pass it as `loaded`, and later calls in this process then return that.
        """
        key = self.name, *self.files.values()
        with _loading:
            if self.files and (stored := _loaded.pop(key, None) or loaded or self._read_stored()):
                _loaded[key] = stored
                if len(_loaded) > _MAX_LOADED:
                    del _loaded[next(iter(_loaded))]
                return stored
            tokenizer = load_tokenizer(self.name)
        if self.vocabulary not in (None, tokenizer.vocabulary):
            raise BadValueError(
                f"The tokenizer {self.name!r} no longer has the vocabulary that this corpus was prepared with. "
                "Pass the right one as tokenizer=."
            )
        return tokenizer

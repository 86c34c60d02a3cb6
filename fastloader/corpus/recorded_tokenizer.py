"""`RecordedTokenizer`: names the tokenizer of a corpus, and loads it, if possible from files stored with the corpus."""

import hashlib
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from fastloader.arrays import digest_of
from fastloader.errors import BadValueError, MissingFileError, file_errors
from fastloader.io.paths import AnyPath
from fastloader.tokenizers import Tokenizer, TokenizerLike, load_tokenizer, tokenizer_from_files
from fastloader.tokenizers.objects import is_object_name

_MAX_LOADED = 4
_loaded: dict[tuple[str, ...], Tokenizer] = {}  # by name and checksums, most recent last
_loading = threading.Lock()  # so that a worker's threads load one copy between them


@dataclass(frozen=True)
class RecordedTokenizer:
    """`vocabulary` is a digest, if one is known. `files` has the SHA-256 of each stored file, by path in `folder`.

    `held` has the content of those files, by name, for an object that no folder has yet.
    """

    name: str
    vocabulary: str | None = None
    files: Mapping[str, str] = field(default_factory=dict)
    folder: AnyPath | None = None
    vocab_size: int | None = None
    held: Mapping[str, bytes] = field(default_factory=dict, repr=False, compare=False)

    @staticmethod
    def given(tokenizer: TokenizerLike) -> "RecordedTokenizer":
        """Returns the record for a user's `tokenizer=`. A name or a path is not loaded until it is needed."""
        if isinstance(tokenizer, str | os.PathLike):
            return RecordedTokenizer(os.fspath(tokenizer))
        return RecordedTokenizer.of(load_tokenizer(tokenizer))

    @staticmethod
    def of(tokenizer: Tokenizer) -> "RecordedTokenizer":
        """Returns the record for a new corpus. In this process, its `load` returns `tokenizer` itself."""
        checksums = {name: hashlib.sha256(data).hexdigest() for name, data in tokenizer.files.items()}
        # Named by content, so that replacing a corpus does not change the old one's files.
        folder = f"tokenizer-{digest_of(sorted(checksums.items()))}"
        files = {f"{folder}/{name}": checksum for name, checksum in checksums.items()}
        held = tokenizer.files if is_object_name(tokenizer.name) else {}
        recorded = RecordedTokenizer(tokenizer.name, tokenizer.vocabulary, files, None, tokenizer.vocab_size, held)
        if files:
            with _loading:
                recorded._remember(tokenizer)
        return recorded

    @property
    def _key(self) -> tuple[str, ...]:
        return self.name, *self.files.values()

    def _remember(self, tokenizer: Tokenizer) -> None:
        _loaded.pop(self._key, None)
        _loaded[self._key] = tokenizer
        if len(_loaded) > _MAX_LOADED:
            del _loaded[next(iter(_loaded))]

    def contents(self) -> dict[str, bytes]:
        """Returns the bytes of each file to store with the corpus, by path."""
        return {path: self.load().files[PurePosixPath(path).name] for path in self.files}

    def __str__(self) -> str:
        return repr(self.name) + (f" (vocabulary {self.vocabulary[:8]})" if self.vocabulary else "")

    def same_as(self, other: "RecordedTokenizer") -> bool:
        if self.vocabulary and other.vocabulary:
            return self.vocabulary == other.vocabulary
        return self.name == other.name

    def _read_stored(self) -> Tokenizer | None:
        if self.held:
            return tokenizer_from_files(self.name, self.held)
        if self.folder is None or not self.files or not all((self.folder / name).is_file() for name in self.files):
            return None
        contents = {}
        for name, checksum in self.files.items():
            with file_errors(path := self.folder / name):
                data = contents[PurePosixPath(name).name] = path.read_bytes()
            if hashlib.sha256(data).hexdigest() != checksum:
                raise BadValueError(f"{path} does not match its checksum. Copy it again, or pass tokenizer=.")
        return tokenizer_from_files(self.name, contents)

    def load(self) -> Tokenizer:
        """Loads the stored files or, if they were not copied with the corpus, the tokenizer of this name."""
        with _loading:
            if stored := _loaded.get(self._key) or self._read_stored():
                self._remember(stored)
                return stored
            if self.files and is_object_name(self.name):
                raise MissingFileError(
                    f"{self.folder} lacks the files of its tokenizer {self.name}, such as {min(self.files)}. Copy them "
                    "too, or pass tokenizer=."
                )
            tokenizer = load_tokenizer(self.name)
        if self.vocabulary not in (None, tokenizer.vocabulary):
            raise BadValueError(
                f"The tokenizer {self.name!r} no longer has the vocabulary that this corpus was prepared with. "
                "Pass the right one as tokenizer=."
            )
        return tokenizer

"""`TokenizedDocuments`: tokenizes raw files while training, with no prepared corpus."""

import itertools
import logging
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import digest_of
from fastloader.corpus.evidence import sample_every_file
from fastloader.errors import BadValueError, StorageError, check_int
from fastloader.fixed import fixed
from fastloader.io.file import File
from fastloader.io.remote.client import check_options
from fastloader.iterators.cursor import cannot_go_back
from fastloader.iterators.dataset import Dataset
from fastloader.iterators.stream import StreamIterator
from fastloader.state.compare import State, plain
from fastloader.streaming.chunks import content_digest
from fastloader.text.documents import DocumentReader
from fastloader.text.encoding import Encoder
from fastloader.text.fragments import Fragment
from fastloader.text.hub_datasets import StreamedDataset
from fastloader.text.inputs import Inputs
from fastloader.text.read_options import ReadOptions
from fastloader.tokenizers import TokenizerLike

_BATCH_CHARACTERS = 1 << 20  # text to tokenize per call; tokenizers are fastest on many texts at once


class _Position(NamedTuple):
    """The index of the current input, and the documents read from it and in total. Counts include all ranks.

    Saved states use these field names.
    """

    source: int = 0
    in_source: int = 0
    documents: int = 0


class _RankInputs:
    """Reads the documents that belong to one rank. All iterators of a dataset use the same instance."""

    def __init__(self, inputs: Inputs, options: ReadOptions, encoder: Encoder, rank: int, world_size: int) -> None:
        self._inputs, self._options, self.encoder, self._rank, self._world_size = (
            inputs,
            options,
            encoder,
            rank,
            world_size,
        )
        self._started: set[int] = set()  # indices of the inputs that any iterator has started to read
        self._files = [item for item in inputs.items if isinstance(item, File)]
        self.digest = content_digest(self._files)

    @cached_property
    def evidence(self) -> str | None:
        datasets = [item.identity for item in self._inputs.items if isinstance(item, StreamedDataset)]
        try:
            return digest_of([sample_every_file(self._files), *datasets])
        except StorageError:  # the position can still be saved, and `next` raises this if it needs the file
            return None

    def new_reader(self) -> DocumentReader:
        reader = DocumentReader(self._options, self.encoder, ids=False)
        reader.findings.skipped.update(self._inputs.skipped)
        return reader

    def documents(self, reader: DocumentReader, start: _Position) -> Iterator[tuple[list[Fragment], _Position]]:
        """Yields this rank's documents from `start` on, each with the position after it."""
        total = start.documents - start.in_source
        for number, item in itertools.islice(enumerate(self._inputs.items), start.source, None):
            if isinstance(item, Iterator) and number in self._started:
                raise cannot_go_back()
            self._started.add(number)
            for in_source, document in enumerate(reader.read(item), 1):
                if total >= start.documents and total % self._world_size == self._rank:
                    yield list(document.fragments), _Position(number, in_source, total + 1)
                total += 1
        if total < max(1, start.documents):
            raise BadValueError(
                f"The inputs contain {total} documents, but at least {max(1, start.documents)} are needed to start "
                "or resume. Check the inputs and text_field."
            )


@fixed()
class TokenizedDocuments(Dataset):
    """Yields the int32 ids of each document, followed by the end token. Its options are those of `prepare`.

    Rank `r` gets documents `r`, `r + world_size` and so on. Every rank reads all the text, but tokenizes only its own
    documents. Restoring a state rereads the current file up to the saved position. The iterator's `skipped` counts the
    skipped records by reason.
    """

    def __init__(
        self,
        inputs: Any,
        *,
        tokenizer: TokenizerLike = "gpt2",
        text_field: str | Sequence[str] | None = None,
        rank: int = 0,
        world_size: int = 1,
        separator: str | None = None,
        on_error: str = "raise",
        config: str | None = None,
        split: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        format: str | None = None,
        encoding: str | None = None,
        strip: bool = True,
        bos: bool = False,
        eos_token: str | None = None,
        bos_token: str | None = None,
    ) -> None:
        super().__init__()
        world_size = check_int("world_size", world_size)
        rank = check_int("rank", rank, 0, world_size - 1)
        given: dict[str, Any] = {"text_field": text_field, "separator": separator, "on_error": on_error}
        options = ReadOptions.checked(**given, format=format, encoding=encoding, strip=strip)
        resolved = Inputs(
            inputs, config=config, split=split, any_type=bool(format), storage_options=check_options(storage_options)
        )
        encoder = Encoder.for_tokenizer(tokenizer, bos=bos, eos_token=eos_token, bos_token=bos_token)
        self._inputs = _RankInputs(resolved, options, encoder, rank, world_size)
        given |= {name: token for name, token in {"eos_token": eos_token, "bos_token": bos_token}.items() if token}
        given |= {name: value for name in ("format", "encoding") if (value := getattr(options, name))}
        given |= ({} if strip else {"strip": False}) | ({"bos": True} if bos else {})  # older states have neither
        settings = {"tokenizer": self._inputs.encoder.digest, "rank": rank, "world_size": world_size, **plain(given)}
        self._identity = {"stream": "TokenizedDocuments", "inputs": self._inputs.digest, **settings}

    def __iter__(self) -> "_DocumentIterator":
        return _DocumentIterator(self._inputs, self._identity)


class _DocumentIterator(StreamIterator):
    def __init__(self, inputs: _RankInputs, identity: State) -> None:
        self._inputs, self._identity = inputs, identity
        self._warned: set[str] = set()
        self._seek(_Position())
        super().__init__()

    def _seek(self, position: _Position) -> None:
        self._position, self._reader = position, self._inputs.new_reader()
        self._documents: Any = self._inputs.documents(self._reader, position)
        self._ready: deque[tuple[NDArray[np.int32], _Position]] = deque()

    @property
    def skipped(self) -> Counter[str]:
        return self._reader.findings.skipped.copy()

    def _warn(self, leaked: dict[str, int]) -> None:
        self._reader.findings.altered.update(leaked)
        for kind, message in self._reader.findings.warnings().items():
            if kind not in self._warned:
                self._warned.add(kind)
                logging.getLogger("fastloader").warning("In the text read so far: %s", message)

    def _advance(self) -> NDArray[np.int32]:
        if not self._ready:
            documents, size = [], 0
            for fragments, position in self._documents:
                documents.append((fragments, position))
                if (size := size + sum(len(fragment.text) + 64 for fragment in fragments)) >= _BATCH_CHARACTERS:
                    break
            if not documents:
                raise StopIteration
            all_fragments = [fragment for fragments, _ in documents for fragment in fragments]
            tokens, lengths, _, leaked = self._inputs.encoder.encode(all_fragments)
            self._warn(leaked)
            ends = np.cumsum(lengths)[[fragment.last for fragment in all_fragments]]
            self._ready.extend(
                zip(np.split(tokens.astype(np.int32), ends[:-1]), (at for _, at in documents), strict=True)
            )
        ids, self._position = self._ready.popleft()
        return ids

    def _settings(self) -> State:
        return dict(self._identity)

    def _evidence(self) -> str | None:
        return self._inputs.evidence

    def _encode(self, position: _Position) -> State:
        return position._asdict()

    def _restore(self, encoded: State) -> None:
        self._seek(_Position(**encoded))

    def _release(self) -> None:
        self._documents = None

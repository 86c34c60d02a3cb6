"""The interface of all tokenizers, and the byte tokenizer."""

import abc
import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Common special tokens, tried in order if no `tokenizer_config.json` defines the token.
COMMON_TOKENS = {
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"),
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "[BOS]", "[CLS]", "<|endoftext|>"),
}


def vocabulary_digest(ids: Mapping[str, int]) -> str:
    return hashlib.sha256(json.dumps(sorted(zip(ids.values(), ids, strict=True))).encode()).hexdigest()


class Tokenizer(abc.ABC):
    """Encodes ordinary text, so that a literal such as `<|endoftext|>` does not become a special token. Thread-safe."""

    name: str  # passing this to `load_tokenizer` gives the same tokenizer, unless it came from an object
    vocab_size: int
    eos_id: int | None
    bos_id: int | None
    digest: str  # changes whenever the token ids would change

    @cached_property
    @abc.abstractmethod
    def vocabulary(self) -> str:
        """A digest of what each id stands for. It does not depend on the file format that the tokenizer came in."""

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The files that `tokenizer_from_files` needs, by name. Empty if `name` alone identifies the tokenizer."""
        return {}

    @cached_property
    def leaked_tokens(self) -> dict[int, str]:
        """The special tokens that `encode` can produce even from ordinary text, by id."""
        return {}

    @cached_property
    def dropped_characters(self) -> str:
        """Some common characters that `encode` leaves out."""
        return ""

    @property
    def added_tokens(self) -> list[str]:
        """The tokens that were added to the learned vocabulary, whether or not they are marked as special."""
        return []

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        """Returns the ids of each text, without start or end tokens. The texts must not contain lone surrogates."""

    @abc.abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    def token_id(self, token: str) -> int | None:
        """Returns the id of the token with this text, or None if the text is not a single token."""
        (ids,) = self.encode([token])
        return int(ids[0]) if len(ids) == 1 else None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest dtype that holds every id."""
        return np.min_scalar_type(self.vocab_size - 1)


class Bytes(Tokenizer):
    """UTF-8 bytes, with 256 as the end token."""

    name = digest = vocabulary = "bytes"
    vocab_size = 257
    eos_id = bos_id = 256

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return b"".join(b"<|endoftext|>" if i == 256 else bytes([i]) for i in ids).decode(errors="replace")

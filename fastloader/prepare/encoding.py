"""From fragments to tokens."""

import hashlib
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus.arrays import Ints, Mask
from fastloader.corpus.paths import PathLike
from fastloader.errors import INT32_MAX, BadValueError
from fastloader.prepare.fragments import Fragment
from fastloader.tokenizers import Tokenizer, load_tokenizer
from fastloader.tokenizers.huggingface import HuggingFace


def _common(a: NDArray[Any], b: NDArray[Any]) -> int:
    n = min(len(a), len(b))
    return int(np.argmin(np.append(a[:n] == b[:n], False)))


@dataclass(frozen=True)
class Encoder:
    """Names its tokenizer rather than holding it, so that it is cheap to send to another process."""

    name: str
    digest: str
    eos_id: int | None
    bos_id: int | None  # None unless it is added
    chat: bool

    @classmethod
    def for_tokenizer(
        cls, name: PathLike, *, eos_token: str | None = None, bos: bool = False, chat: bool = False
    ) -> "Encoder":
        tokenizer = load_tokenizer(name)
        eos_id = tokenizer.eos_id if eos_token is None else tokenizer.token_id(eos_token)
        if eos_id is None and (eos_token is not None or not chat):
            fault = "names no end token" if eos_token is None else f"has no token {eos_token!r}"
            raise BadValueError(f"The tokenizer {tokenizer.name!r} {fault}. Name one with eos_token= (--eos-token).")
        if bos and (chat or tokenizer.bos_id is None):
            fault = "the chat template places the start token" if chat else f"{tokenizer.name!r} has no start token"
            raise BadValueError(f"bos=True cannot be met: {fault}. Leave it out.")
        if tokenizer.vocab_size - 1 > INT32_MAX:
            raise BadValueError(f"{tokenizer.name!r} has ids up to {tokenizer.vocab_size - 1}, beyond int32.")
        return cls(tokenizer.name, tokenizer.digest, eos_id, tokenizer.bos_id if bos else None, chat)

    def load(self) -> Tokenizer:
        if (tokenizer := load_tokenizer(self.name)).digest != self.digest:
            raise BadValueError(f"The tokenizer {self.name!r} changed, or differs on this machine. Make them equal.")
        return tokenizer

    def key(self, fragments: list[Fragment]) -> str:
        """A digest of all that decides their tokens."""
        shape = [(len(text), context, last, turns) for text, context, last, turns in fragments]
        digest = hashlib.sha256(repr((self.digest, self.eos_id, self.bos_id, shape)).encode())
        digest.update(b"".join([fragment.text.encode() for fragment in fragments]))
        return digest.hexdigest()

    def encode(self, fragments: list[Fragment]) -> tuple[NDArray[Any], Ints, Mask | None]:
        """The tokens of all fragments end to end, how many each has, and their mask."""
        tokenizer = self.load()
        if self.chat:
            ids, masks = zip(*(self._conversation(cast(HuggingFace, tokenizer), f) for f in fragments), strict=True)
            tokens = np.concatenate(ids, dtype=tokenizer.dtype, casting="unsafe")
            return tokens, np.array([len(mask) for mask in masks]), np.concatenate(masks)
        encoded = tokenizer.encode([fragment.context + fragment.text for fragment in fragments])
        start, end = (np.array([] if token is None else [token], np.int64) for token in (self.bos_id, self.eos_id))
        parts, lengths = [], []
        for fragment, body in zip(fragments, encoded, strict=True):
            if fragment.context:
                own = [self._without_context(tokenizer, fragment.context, body)]
            else:
                own = [start, body] if len(start) else [body]
            if fragment.last:
                own.append(end)
            parts += own
            lengths.append(sum(map(len, own)))
        return np.concatenate(parts, dtype=tokenizer.dtype, casting="unsafe"), np.array(lengths), None

    def _without_context(self, tokenizer: Tokenizer, context: str, ids: NDArray[Any]) -> NDArray[Any]:
        """Some tokenizers treat the start of a text specially, so a fragment is encoded behind its context."""
        (before,) = tokenizer.encode([context])
        if _common(before, ids) < len(before):
            raise BadValueError(
                f"The tokenizer {self.name!r} joins words, so a long document cannot be encoded in parts (near "
                f"{context!r}). Split it into shorter records, or pass separator=."
            )
        return ids[len(before) :]

    def _conversation(self, tokenizer: HuggingFace, fragment: Fragment) -> tuple[NDArray[Any], Mask]:
        text, edges = fragment.text, [edge for turn in fragment.turns or () for edge in turn]
        ids, *prefixes = tokenizer.with_controls.encode([text, *(text[:edge] for edge in edges)])
        mask = np.zeros(len(ids), bool)
        for before, through in zip(prefixes[::2], prefixes[1::2], strict=True):
            if _common(through, ids) < len(through):
                raise BadValueError(
                    f"The mask of the conversation {text[:80]!r} cannot be derived: {self.name!r} joins its stop "
                    "token to what follows. Use another tokenizer."
                )
            mask[_common(before, ids) : len(through)] = True  # a token that straddles the start is learned
        return ids, mask

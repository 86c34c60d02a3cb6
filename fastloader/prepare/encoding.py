"""Tokenizes fragments."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from fastloader.corpus.arrays import Ints, Mask
from fastloader.corpus.paths import PathLike
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.errors import INT32_MAX, BadValueError
from fastloader.prepare.fragments import Fragment
from fastloader.tokenizers import Tokenizer, load_tokenizer
from fastloader.tokenizers.huggingface import HuggingFace


def _common_prefix_length(a: NDArray[Any], b: NDArray[Any]) -> int:
    n = min(len(a), len(b))
    return int(np.argmin(np.append(a[:n] == b[:n], False)))


def _leaked(tokenizer: Tokenizer, bodies: list[NDArray[Any]]) -> dict[str, int]:
    if not tokenizer.leaked_tokens:
        return {}
    counts = np.bincount(np.concatenate(bodies), minlength=tokenizer.vocab_size)
    return {
        f"places where text became the special token {token}": int(counts[i])
        for i, token in tokenizer.leaked_tokens.items()
        if counts[i]
    }


class Encoded(NamedTuple):
    """`lengths` has the token count of each fragment. `leaked` counts special tokens that came from ordinary text."""

    tokens: NDArray[Any]
    lengths: Ints
    mask: Mask | None
    leaked: dict[str, int]


@dataclass(frozen=True)
class Encoder:
    """Tokenizer settings. It refers to the tokenizer, so it is cheap to send to another process."""

    tokenizer: RecordedTokenizer
    digest: str
    eos_id: int | None
    bos_id: int | None  # None unless documents get a start token
    chat: bool

    @property
    def name(self) -> str:
        return self.tokenizer.name

    @classmethod
    def for_tokenizer(
        cls, name: PathLike, *, eos_token: str | None = None, bos: bool = False, chat: bool = False
    ) -> "Encoder":
        tokenizer = load_tokenizer(name)
        eos_id = tokenizer.eos_id if eos_token is None else tokenizer.token_id(eos_token)
        if eos_id is None and (eos_token is not None or not chat):
            problem = "does not define an end token" if eos_token is None else f"has no token {eos_token!r}"
            raise BadValueError(f"The tokenizer {tokenizer.name!r} {problem}. Set one with eos_token= (--eos-token).")
        if bos and (chat or tokenizer.bos_id is None):
            problem = (
                "the chat template already adds the start token" if chat else f"{tokenizer.name!r} has no start token"
            )
            raise BadValueError(f"Cannot use bos=True: {problem}. Remove that option.")
        if tokenizer.vocab_size - 1 > INT32_MAX:
            raise BadValueError(
                f"{tokenizer.name!r} has ids up to {tokenizer.vocab_size - 1}, which do not fit int32. "
                "Use another tokenizer."
            )
        return cls(RecordedTokenizer.of(tokenizer), tokenizer.digest, eos_id, tokenizer.bos_id if bos else None, chat)

    def load(self) -> Tokenizer:
        if (tokenizer := self.tokenizer.load()).digest != self.digest:
            raise BadValueError(
                f"The tokenizer {self.name!r} changed during the run, or differs on this machine. "
                "Use the same tokenizer files everywhere."
            )
        return tokenizer

    def can_cut(self, before: str, after: str) -> bool:
        """Whether `before` has the same tokens alone as in front of `after`."""
        alone, together = self.load().encode([before, before + after])
        return _common_prefix_length(alone, together) == len(alone)

    def encode(self, fragments: list[Fragment]) -> Encoded:
        """The mask is None unless `chat`."""
        tokenizer = self.load()
        if self.chat:
            ids, masks = zip(
                *(self._encode_conversation(cast(HuggingFace, tokenizer), f) for f in fragments), strict=True
            )
            tokens = np.concatenate(ids, dtype=tokenizer.dtype, casting="unsafe")
            return Encoded(tokens, np.array([len(mask) for mask in masks]), np.concatenate(masks), {})
        encoded = tokenizer.encode([fragment.context + fragment.text for fragment in fragments])
        bodies = [
            self._without_context(tokenizer, fragment.context, ids) if fragment.context else ids
            for fragment, ids in zip(fragments, encoded, strict=True)
        ]
        start, end = (np.array([] if token is None else [token], np.uint32) for token in (self.bos_id, self.eos_id))
        parts, lengths = [], []
        for fragment, body in zip(fragments, bodies, strict=True):
            opens = self.bos_id is not None and not fragment.context
            parts += [start, body] if opens else [body]
            if fragment.last:
                parts.append(end)
            lengths.append(opens + len(body) + fragment.last)
        tokens = np.concatenate(parts, dtype=tokenizer.dtype, casting="unsafe")
        return Encoded(tokens, np.array(lengths), None, _leaked(tokenizer, bodies))

    def _without_context(self, tokenizer: Tokenizer, context: str, ids: NDArray[Any]) -> NDArray[Any]:
        """Removes the tokens of `context` from the start of `ids`.

        Some tokenizers treat the start of a text specially, so a fragment is encoded with its context in front.
        """
        (before,) = tokenizer.encode([context])
        if _common_prefix_length(before, ids) < len(before):
            raise BadValueError(
                f"The tokenizer {self.name!r} merges tokens across words, so a long document cannot be encoded in "
                f"parts (near {context!r}). Split it into shorter records, or pass separator=."
            )
        return ids[len(before) :]

    def _encode_conversation(self, tokenizer: HuggingFace, fragment: Fragment) -> tuple[NDArray[Any], Mask]:
        text, edges = fragment.text, [edge for turn in fragment.turns or () for edge in turn]
        ids, *prefixes = tokenizer.engine_with_special_tokens.encode([text, *(text[:edge] for edge in edges)])
        mask = np.zeros(len(ids), bool)
        for before, through in zip(prefixes[::2], prefixes[1::2], strict=True):
            if _common_prefix_length(through, ids) < len(through):
                raise BadValueError(
                    f"The mask of the conversation {text[:80]!r} cannot be derived: {self.name!r} merges its stop "
                    "token with the text after it. Use another tokenizer."
                )
            # A token that straddles the start of the turn counts toward the loss.
            mask[_common_prefix_length(before, ids) : len(through)] = True
        return ids, mask

"""Tokenizes each text once, and turns its ranges of characters into a mask of tokens.

Not all tokenizers report offsets, so we count the tokens before a character by encoding the text up to it. Nothing
merges across a special token, so only the text from the last special token on has to be encoded.
"""

import bisect
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Mask
from fastloader.errors import BadValueError
from fastloader.text.conversations.turns import any_of
from fastloader.text.fragments import Fragment
from fastloader.tokenizers import Tokenizer
from fastloader.tokenizers.huggingface import HuggingFace

_MAX_CACHED_CHARACTERS = 128


def common_prefix_length(a: NDArray[Any], b: NDArray[Any]) -> int:
    n = min(len(a), len(b))
    return int(np.argmin(np.append(a[:n] == b[:n], False)))


def _n_within(prefix: list[int], ids: NDArray[Any], decode: Callable[[list[int]], str]) -> int:
    """Counts the leading `ids` that lie wholly within the text encoded as `prefix`, not one that straddles its end."""
    if ids[: len(prefix)].tolist() == prefix:
        return len(prefix)
    # The end of a text may be divided differently once more follows: GPT-2 splits a blank line before a word.
    n = same = common_prefix_length(np.array(prefix), ids)
    rest = decode(prefix[same:])
    while n < len(ids) and (text := decode(ids[same : n + 1].tolist())) and rest.startswith(text):
        n += 1
    return n


def answer_masks(tokenizer: Tokenizer, fragments: Sequence[Fragment], bodies: Sequence[NDArray[Any]]) -> list[Mask]:
    """Returns the masks of untemplated texts, whose one learned range runs to the end. `bodies` holds their ids."""
    prompts = tokenizer.encode([fragment.text[: fragment.turns[0][0]] for fragment in fragments])
    pairs = zip(prompts, bodies, strict=True)
    masks = [np.arange(len(ids)) >= _n_within(prompt.tolist(), ids, tokenizer.decode) for prompt, ids in pairs]
    for fragment, ids, mask in zip(fragments, bodies, masks, strict=True):
        for hole in fragment.holes:
            prefixes = tokenizer.encode([fragment.text[:edge] for edge in hole])
            mask[slice(*(_n_within(prefix.tolist(), ids, tokenizer.decode) for prefix in prefixes))] = False
    return masks


class _ChatEncoder:
    def __init__(self, tokenizer: HuggingFace, has_escapes: bool) -> None:
        self._tokenizer, self._engine = tokenizer, tokenizer.chat_engine(has_escapes=has_escapes)
        self._ids = {token: tokenizer.token_id(token) for token in tokenizer.special_tokens}
        self._special = re.compile(any_of(self._ids))
        self._is_special = np.isin(np.arange(tokenizer.vocab_size), np.array(list(self._ids.values())))
        self._encode_short = functools.lru_cache(maxsize=1024)(self._encode)  # the same few headers open most replies

    def _encode(self, text: str) -> list[int]:
        return list(self._engine.encode([text])[0].tolist())

    def _mask(self, fragment: Fragment, ids: NDArray[Any]) -> Mask:
        text, mask = fragment.text, np.zeros(len(ids), bool)
        matches, found = list(self._special.finditer(text)), self._is_special.take(ids).nonzero()[0]
        if [self._ids[match[0]] for match in matches] != ids[found].tolist():  # as when a character is unknown
            matches = []
        ends, indices = [match.end() for match in matches], found.tolist()

        def since_special(edge: int) -> tuple[int, list[int]]:
            """Returns the index of the last special token before `edge` (or 0), and the ids from it to `edge`."""
            if (k := bisect.bisect_right(ends, edge) - 1) >= 0:
                tail = text[matches[k].start() : edge]
                tail_ids = (self._encode_short if len(tail) <= _MAX_CACHED_CHARACTERS else self._encode)(tail)
                if tail_ids[0] == self._ids[matches[k][0]]:
                    return indices[k], tail_ids
            return 0, self._encode(text[:edge])

        for start, end in fragment.turns:
            (first, before), (last, through) = since_special(start), since_special(end)
            if ids[last : last + len(through)].tolist() != through:
                raise BadValueError(
                    f"The mask of the conversation {text[:80]!r} cannot be derived: {self._tokenizer.name!r} merges "
                    "its stop token with the text after it. Use another tokenizer."
                )
            mask[first + _n_within(before, ids[first:], self._engine.decode) : last + len(through)] = True
        for hole in fragment.holes:
            edges = (at + _n_within(tail, ids[at:], self._engine.decode) for at, tail in map(since_special, hole))
            mask[slice(*edges)] = False
        return mask

    def encode(self, fragments: Sequence[Fragment]) -> tuple[list[NDArray[Any]], list[Mask]]:
        encoded = self._engine.encode([fragment.text for fragment in fragments])
        return encoded, [self._mask(fragment, ids) for fragment, ids in zip(fragments, encoded, strict=True)]


_chat_encoder = functools.lru_cache(maxsize=4)(_ChatEncoder)


def encode_chats(tokenizer: HuggingFace, fragments: Sequence[Fragment]) -> tuple[list[NDArray[Any]], list[Mask]]:
    """Returns the ids and the mask of each rendered conversation."""
    ids, masks = _chat_encoder(tokenizer, False).encode(fragments)
    for i, fragment in enumerate(fragments):
        if fragment.n_escapes:
            (ids[i],), (masks[i],) = _chat_encoder(tokenizer, True).encode([fragment])
    return ids, masks

"""`Encoder`: turns fragments of documents into token ids and loss masks, and adds the start and end tokens."""

import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from fastloader.arrays import Ints, Mask
from fastloader.corpus.recorded_tokenizer import RecordedTokenizer
from fastloader.errors import INT32_MAX, BadTypeError, BadValueError, check_seed
from fastloader.text.conversations.masks import answer_masks, common_prefix_length, encode_chats
from fastloader.text.conversations.options import Tuning
from fastloader.text.fields import check_switches
from fastloader.text.fill_in_middle import Cutter, FillInMiddle
from fastloader.text.fragments import Fragment
from fastloader.tokenizers import Tokenizer, TokenizerLike, load_tokenizer
from fastloader.tokenizers.huggingface import HuggingFace


class _Default(str):
    """Marks the default tokenizer, so that it can be told apart from an explicit `tokenizer="gpt2"`."""


DEFAULT_TOKENIZER: str = _Default("gpt2")
_GPT2_EOS_ID = 50256


def _named_token(tokenizer: Tokenizer, option: str, token: Any) -> int:
    """Returns the id for `eos_token=` or `bos_token=`."""
    if not isinstance(token, str):
        raise BadTypeError(f"{option} must be the text of a token, but is {token!r}.")
    if (found := tokenizer.token_id(token)) is None:
        raise BadValueError(
            f"The tokenizer {tokenizer.name!r} has no token {token!r}. Name one that it has with {option}= "
            f"(--{option.replace('_', '-')}), or add that token to it."
        )
    return found


class Encoded(NamedTuple):
    """`lengths` has the token count of each fragment. `leaked` counts special tokens that came from ordinary text."""

    tokens: NDArray[Any]
    lengths: Ints
    mask: Mask | None
    leaked: dict[str, int]


@dataclass(frozen=True)
class Encoder:
    """It holds a reference to the tokenizer and not its vocabulary, so it is cheap to send to another process."""

    tokenizer: RecordedTokenizer
    digest: str
    eos_id: int | None
    bos_id: int | None  # None unless documents get a start token
    tuning: Tuning | None = None  # None for plain text
    is_default: bool = False  # no tokenizer was passed, so records of ids get none
    option_for_text: str | None = None  # an option that was passed, and that records of ids cannot obey
    cutter: Cutter | None = None

    @property
    def has_mask(self) -> bool:
        return self.tuning is not None and not self.tuning.prompts

    @property
    def name(self) -> str:
        return self.tokenizer.name

    @classmethod
    def for_tokenizer(
        cls,
        name: TokenizerLike,
        *,
        eos_token: str | None = None,
        bos: bool = False,
        bos_token: str | None = None,
        tuning: Tuning | None = None,
    ) -> "Encoder":
        if isinstance(bos, str):
            raise BadTypeError(f"bos must be True or False, but is {bos!r}. Name a start token with bos_token=.")
        check_switches(bos=bos)
        is_default, chat = isinstance(name, _Default), bool(tuning and tuning.chat)
        for_text = {
            "bos=True": bos,
            "bos_token=": bos_token is not None,
            "eos_token= with no tokenizer=": is_default and eos_token is not None,
        }
        option = next((option for option, is_given in for_text.items() if is_given), None)
        if is_default and not (option or (tuning and tuning.reads_text)):  # it is not loaded until some text needs it
            return cls(RecordedTokenizer("gpt2"), "gpt2", _GPT2_EOS_ID, None, tuning, is_default=True)
        tokenizer = load_tokenizer(str(name) if is_default else name)
        tuning = tuning and tuning.with_templates(tokenizer)
        eos_id = tokenizer.eos_id if eos_token is None else _named_token(tokenizer, "eos_token", eos_token)
        if eos_id is None and not chat:
            raise BadValueError(
                f"The tokenizer {tokenizer.name!r} does not define an end token. Name one of its tokens with "
                "eos_token= (--eos-token). If none suits, first add a special token to it, such as <|endoftext|>."
            )
        if bos and chat:
            raise BadValueError(
                "Cannot use bos=True: with chat=True, only the chat template adds a start token. Remove that option. "
                "If the template reads bos_token and the tokenizer does not name one, pass bos_token=."
            )
        bos_id = tokenizer.bos_id if bos else None
        if bos_token is not None:
            bos_id = _named_token(tokenizer, "bos_token", bos_token)
            if tuning and chat:
                tuning, bos_id = tuning.with_bos_token(bos_token), None
        elif bos and bos_id is None:
            raise BadValueError(
                f"Cannot use bos=True: {tokenizer.name!r} has no start token. Name one with bos_token= (--bos-token)."
            )
        if tokenizer.vocab_size - 1 > INT32_MAX:
            raise BadValueError(
                f"{tokenizer.name!r} has ids up to {tokenizer.vocab_size - 1}, which do not fit int32. "
                "Use another tokenizer."
            )
        if dropped := tokenizer.dropped_characters:
            logging.getLogger("fastloader").warning(
                "The tokenizer %r leaves out the characters that it has no token for, such as %r, and those are not "
                "counted. Train it with an unk_token, or with initial_alphabet=ByteLevel.alphabet().",
                tokenizer.name,
                dropped[:10],
            )
        return cls(RecordedTokenizer.of(tokenizer), tokenizer.digest, eos_id, bos_id, tuning, is_default, option)

    def with_fim(self, fim: FillInMiddle | None, seed: int) -> "Encoder":
        if fim is None:
            return self
        if not isinstance(fim, FillInMiddle):
            raise BadTypeError(f"fim must be a fl.FillInMiddle(prefix, middle, suffix), but is {fim!r}.")
        if self.tuning:
            raise BadValueError(f"fim= is for plain text, and cannot be used with {self.tuning.named}. Remove one.")
        cutter = Cutter.of(fim, check_seed(seed), self.load(), self.bos_id, self.eos_id)
        return replace(self, cutter=cutter, option_for_text="fim=")

    def arranged(self, fragments: Iterable[Fragment]) -> Iterable[Fragment]:
        """Returns a document's fragments in the order in which to encode them."""
        return self.cutter.arranged(fragments, self.can_cut) if self.cutter else fragments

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
        return common_prefix_length(alone, together) == len(alone)

    def encode(self, fragments: list[Fragment]) -> Encoded:
        """Tokenizes fragments, which must be all text or all ids. The mask is None for plain text and prompts."""
        if fragments[0].ids:
            return self._join_ids(fragments)
        tokenizer = self.load()
        if self.tuning and self.tuning.prompts:
            return self._encode_prompts(tokenizer, self.tuning, fragments)
        if self.tuning and self.tuning.chat:
            ids, masks = encode_chats(cast(HuggingFace, tokenizer), fragments)
            tokens = np.concatenate(ids, dtype=tokenizer.dtype, casting="unsafe")
            return Encoded(tokens, np.array([len(mask) for mask in masks]), np.concatenate(masks), {})
        encoded = tokenizer.encode([fragment.context + fragment.text for fragment in fragments])
        context_ids = functools.cache(lambda context: tokenizer.encode([context])[0])
        bodies = [
            self._without_context(context_ids, fragment.context, ids) if fragment.context else ids
            for fragment, ids in zip(fragments, encoded, strict=True)
        ]
        start, end = (np.array([] if token is None else [token], np.uint32) for token in (self.bos_id, self.eos_id))
        parts, lengths = [], []
        for fragment, body in zip(fragments, bodies, strict=True):
            if (head := fragment.marks) is None and self.bos_id is not None and not fragment.context:
                head = start
            parts += [body] if head is None else [head, body]
            if fragment.last:
                parts.append(end)
            lengths.append((0 if head is None else len(head)) + len(body) + fragment.last)
        tokens = np.concatenate(parts, dtype=tokenizer.dtype, casting="unsafe")
        mask = None
        if self.tuning:
            masks, around = answer_masks(tokenizer, fragments, bodies), (np.zeros(len(start), bool), np.ones(1, bool))
            mask = np.concatenate([part for body in masks for part in (around[0], body, around[1])])
        return Encoded(tokens, np.array(lengths), mask, self._leaked(tokenizer, bodies))

    def _encode_prompts(self, tokenizer: Tokenizer, tuning: Tuning, fragments: list[Fragment]) -> Encoded:
        texts = [fragment.text for fragment in fragments]
        if tuning.chat:
            bodies = encode_chats(cast(HuggingFace, tokenizer), fragments)[0]
        elif tuning.mask_prompt:  # as in training, where GPT-2 divides the blank line differently since a word follows
            answered = tokenizer.encode([text + "A" * text.endswith("\n\n") for text in texts])
            masks = answer_masks(tokenizer, [Fragment(text, turns=((len(text), 0),)) for text in texts], answered)
            bodies = [ids[~mask] for ids, mask in zip(answered, masks, strict=True)]
        else:
            bodies = tokenizer.encode(texts)
        start = np.array([] if self.bos_id is None else [self.bos_id], np.uint32)
        tokens = np.concatenate(
            [part for ids in bodies for part in (start, ids)], dtype=tokenizer.dtype, casting="unsafe"
        )
        lengths = np.array([len(start) + len(ids) for ids in bodies])
        return Encoded(tokens, lengths, None, {} if tuning.chat else self._leaked(tokenizer, bodies))

    def _leaked(self, tokenizer: Tokenizer, bodies: list[NDArray[Any]]) -> dict[str, int]:
        if not (leaked := tokenizer.leaked_tokens | (self.cutter.leaked if self.cutter else {})):
            return {}
        counts = np.bincount(np.concatenate(bodies), minlength=tokenizer.vocab_size)
        shown = {i: token if token.isprintable() else repr(token) for i, token in leaked.items() if counts[i]}
        return {f"places where text became the special token {token}": int(counts[i]) for i, token in shown.items()}

    def _join_ids(self, fragments: list[Fragment]) -> Encoded:
        """Always gives a mask and a dtype that holds any id, since other workers' records may need them."""
        lengths = [len(fragment.ids) // 4 for fragment in fragments]
        tokens = np.frombuffer(b"".join(fragment.ids for fragment in fragments), np.int32)
        mask = b"".join(fragment.mask or b"\1" * n for fragment, n in zip(fragments, lengths, strict=True))
        dtype = np.dtype(np.uint32) if self.is_default else self.load().dtype
        return Encoded(tokens.astype(dtype), np.array(lengths), np.frombuffer(mask, bool), {})

    def _without_context(self, encode: Callable[[str], NDArray[Any]], context: str, ids: NDArray[Any]) -> NDArray[Any]:
        """Removes the tokens of `context` from the start of `ids`.

        Some tokenizers treat the start of a text specially, so a fragment is encoded with its context in front.
        """
        before = encode(context)
        if common_prefix_length(before, ids) < len(before):
            raise BadValueError(
                f"The tokenizer {self.name!r} merges tokens across words, so a long document cannot be encoded in "
                f"parts (near {context!r}). Split it into shorter records, or pass separator=."
            )
        return ids[len(before) :]

"""Reads records that are already tokenized: single documents, packed ones and preference pairs."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastloader.corpus import tokenized
from fastloader.corpus.spelling import Names, Speller, is_blank
from fastloader.corpus.tokenized import FIELDS, IDS, LABELS, MASKS, PACKING, Tokens
from fastloader.errors import FastloaderError
from fastloader.text.conversations.masks import common_prefix_length
from fastloader.text.encoding import Encoder
from fastloader.text.fragments import Fragment
from fastloader.text.readers.base import Fault

# For the prompt and each side of a pair, the names of its fields and what each stands for.
_PARTS = {
    part: {name: field for field in FIELDS for name in (f"{part}_{field}", f"{field}_{part}")} | {f"{part}_ids": IDS}
    for part in ("prompt", "chosen", "rejected")
}
PAIR_FIELDS = tuple(name for names in _PARTS.values() for name in names)
CHOSEN_IDS = tuple(name for name, field in _PARTS["chosen"].items() if field == IDS)
_PAIR_SPELLER = Speller(PAIR_FIELDS)


def _parsed(name: str, value: Any) -> Any:
    """Parses a string as JSON, which is how a CSV cell holds a list. Python and spreadsheets capitalise true."""
    if is_blank(value):
        return None
    try:
        return json.loads(value.strip().lower()) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Fault("bad token ids", f"{name} is the text {value!r:.40}. Make it a list of integers") from None


@contextlib.contextmanager
def _as_faults(encoder: Encoder) -> Iterator[None]:
    if option := encoder.option_for_text:
        raise Fault("already tokenized", f"{IDS} are stored as they are, so {option} cannot apply. Remove that option")
    try:
        yield
    except (FastloaderError, ValueError) as error:
        remedy = ". Convert it to integers" * isinstance(error, TypeError)
        raise Fault("bad token ids", str(error).rstrip(".") + remedy) from None


def _fragment(document: Tokens, encoder: Encoder) -> Fragment:
    ids, mask = document
    if ids.min() < 0:
        raise Fault("bad token ids", f"{IDS} holds {ids.min()}. Remove it, or mark it as padding in attention_mask")
    if not encoder.is_default and ids.max() >= (size := encoder.load().vocab_size):
        detail = f"{IDS} holds {ids.max()}, but {encoder.name!r} has ids from 0 to {size - 1}"
        raise Fault("bad token ids", f"{detail}. Pass the tokenizer that made them, or none")
    return Fragment("", ids=ids.tobytes(), mask=None if mask is None else mask.tobytes())


def read_ids(
    record: Mapping[str, Any], encoder: Encoder, keep: tuple[str, ...], altered: Counter[str]
) -> list[Fragment]:
    """Returns a fragment for each document in the record that has tokens."""
    with _as_faults(encoder):
        record = tokenized.spelled(record)
        names = (*FIELDS, *(name for name in PACKING if name in record and tokenized.is_list(record[name])))
        if (fields := {name: _parsed(name, record[name]) for name in names if name in record})[IDS] is None:
            return []
        documents = tokenized.documents_in(fields, altered)
    fragments = [_fragment(document, encoder) for document in documents if len(document[0])]
    for key in tokenized.unread_in(record):
        if key not in Names(keep):
            altered[tokenized.unread_mask(key)] += 1
    return fragments


def read_pair(
    record: Mapping[str, Any], encoder: Encoder, keep: tuple[str, ...], altered: Counter[str]
) -> tuple[list[Fragment], str]:
    """Returns the chosen and the rejected document, or none for a blank record, and a text that identifies the prompt.

    The prompt is never learned. It is put before the sides, unless both start with it or mask their own start.
    """
    record, parts = _PAIR_SPELLER.spell(record), []
    with _as_faults(encoder):
        for names in _PARTS.values():
            fields = {f: _parsed(name, record[name]) for name, f in names.items() if not is_blank(record.get(name))}
            parts.append(tokenized.tokens_and_mask({IDS: [], **fields}))
    (prompt, _), *sides = parts
    if not any(len(ids) for ids, _ in parts):
        return [], ""
    if not all(len(ids) for ids, _ in sides):
        raise Fault("no assistant turn", "chosen_input_ids or rejected_input_ids is missing or empty. Fill it in")
    if np.array_equal(sides[0][0], sides[1][0]):
        raise Fault("equal sides", "chosen_input_ids and rejected_input_ids are equal. Remove the record")
    masks = [np.ones(len(ids), bool) if mask is None else mask for ids, mask in sides]
    if not any(mask[0] for mask in masks):
        n_given = 0
        prompt = sides[0][0][: masks[0].argmax()]
    elif not (n_given := len(prompt)):
        prompt = sides[0][0][: (n_given := common_prefix_length(sides[0][0], sides[1][0]))]
    elif any(common_prefix_length(prompt, ids) < n_given for ids, _ in sides):
        sides = [(np.append(prompt, ids), None) for ids, _ in sides]
        masks = [np.append(np.zeros(n_given, bool), mask) for mask in masks]
    masks = [mask & (np.arange(len(mask)) >= n_given) for mask in masks]
    if not all(mask[1:].any() for mask in masks):
        raise Fault("no assistant turn", "one side has no token to learn after the prompt. Remove the record")
    fragments = [_fragment((ids, mask), encoder) for (ids, _), mask in zip(sides, masks, strict=True)]
    shared = [name for name in (LABELS, *MASKS) if tokenized.is_list(record.get(name))]
    for key in *tokenized.unread_in(record), *shared:
        if key not in Names((*keep, *PAIR_FIELDS)):
            altered[f"pairs whose {key!r} is not read. Name masks 'chosen_loss_mask' and 'rejected_loss_mask'"] += 1
    return fragments, prompt.tobytes().hex()

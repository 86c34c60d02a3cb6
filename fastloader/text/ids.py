"""Reads records that are already tokenized."""

import json
from collections.abc import Mapping
from typing import Any

from fastloader.corpus.tokenized import FIELDS, IDS, tokens_and_mask
from fastloader.errors import FastloaderError
from fastloader.text.encoding import Encoder
from fastloader.text.fragments import Fragment
from fastloader.text.readers.base import Fault


def _parsed(name: str, value: Any) -> Any:
    """Parses a string as JSON, which is how a CSV cell holds a list. Other values pass through."""
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Fault("bad token ids", f"{name} is the text {value!r:.40}. Make it a list of integers") from None


def read_ids(record: Mapping[str, Any], encoder: Encoder) -> list[Fragment]:
    """Returns the record's ids and mask as one fragment, or no fragment if it has no tokens."""
    if option := encoder.option_for_text:
        raise Fault("already tokenized", f"{IDS} are stored as they are, so {option} cannot apply. Remove that option")
    if (fields := {name: _parsed(name, record.get(name)) for name in FIELDS})[IDS] is None:
        return []
    try:
        ids, mask = tokens_and_mask(fields)
    except (FastloaderError, ValueError) as error:
        raise Fault("bad token ids", str(error).rstrip(".")) from None
    if not len(ids):
        return []
    if ids.min() < 0:
        raise Fault("bad token ids", f"{IDS} holds {ids.min()}. Remove it, or mark it as padding in attention_mask")
    if not encoder.is_default and ids.max() >= (size := encoder.load().vocab_size):
        detail = f"{IDS} holds {ids.max()}, but {encoder.name!r} has ids from 0 to {size - 1}"
        raise Fault("bad token ids", f"{detail}. Pass the tokenizer that made them, or none")
    return [Fragment("", ids=ids.tobytes(), mask=None if mask is None else mask.tobytes())]

"""Splits long documents into fragments, so that memory use does not grow with the length of a document.

Cuts are made only where they do not change the tokens.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fastloader.text.readers.base import SURROGATE, Fault, has_surrogate

FRAGMENT_CHARACTERS = 1 << 18  # minimum length of a fragment, except for a document's last
MAX_UNBROKEN = 1 << 24  # maximum number of characters without a place to cut
SURROGATES = "documents in which a lone surrogate became U+FFFD"  # the label of their count
_CONTEXT_CHARACTERS = 64
_TRIES = 64  # cuts to try for each pattern below, in each stretch of FRAGMENT_CHARACTERS

# The usual places to cut: before a space that follows a non-space, or after a single newline that is between a
# non-space and a letter or digit. Text without spaces may have neither, and is then cut at a line's or sentence's end.
_USUAL_CUT = re.compile(r"(?<=\S)(?= )|(?<=\S\n)(?=[^\W_])")
_OTHER_CUT = re.compile(r"(?<=\S)(?=\s)|(?<=\n)(?=\S)|(?<=[^\W_])(?=[\u3001\u3002\uff01\uff0c\uff1f])")

CanCut = Callable[[str, str], bool]  # whether two texts keep their tokens when they are encoded apart


class Fragment(NamedTuple):
    """A document, or a part of one."""

    text: str
    context: str = ""  # the end of the previous fragment; empty in a document's first fragment
    last: bool = True  # whether this fragment ends its document
    turns: tuple[tuple[int, int], ...] = ()  # for fine-tuning: the ranges of characters to learn
    ids: bytes = b""  # int32 token ids in place of text, for a record that is already tokenized
    mask: bytes | None = None  # a bool for each id, if the record has a mask
    holes: tuple[tuple[int, int], ...] = ()  # ranges within `turns` that are not learned after all
    n_escapes: int = 0  # how often `text` has the tokenizer's `ESCAPE`, which is not part of the document
    marks: NDArray[Any] | None = None  # for fill in the middle: the ids that go before it, in place of a start token


def replace_surrogates(text: str) -> str:
    return SURROGATE.sub("\ufffd", text) if has_surrogate(text) else text


def _find_cut(text: str, start: int, can_cut: CanCut) -> int | None:
    """Returns the first position in the stretch from `start` at which `can_cut` allows a cut, or None."""
    for pattern in _USUAL_CUT, _OTHER_CUT:
        for match in itertools.islice(pattern.finditer(text, start, start + FRAGMENT_CHARACTERS), _TRIES):
            at = match.start()
            after = text[at : at + _CONTEXT_CHARACTERS]
            if not after.isspace() and can_cut(text[max(0, at - _CONTEXT_CHARACTERS) : at], after):
                return at
    return None


def split_document(
    chunks: Iterable[str], strip: bool, can_cut: CanCut, *, keep_blank: bool = False
) -> Iterator[Fragment]:
    """Yields the fragments of one document, or nothing if it is blank. They do not depend on how it is chunked."""
    pending, context, start = "", "", FRAGMENT_CHARACTERS
    for chunk in chunks:
        pending += chunk.lstrip() if strip and not pending and not context else chunk
        while len(pending) >= start + FRAGMENT_CHARACTERS + _CONTEXT_CHARACTERS:
            if (at := _find_cut(pending, start, can_cut)) is not None:
                yield Fragment(pending[:at], context, False)
                pending, context, start = pending[at:], pending[max(0, at - _CONTEXT_CHARACTERS) : at], 0
            elif start > MAX_UNBROKEN:
                raise Fault(
                    "record too large",
                    f"found over {MAX_UNBROKEN:,} characters with no break between words. Split the text",
                )
            start += FRAGMENT_CHARACTERS
    if context or keep_blank or pending.strip():
        yield Fragment(pending.rstrip() if strip else pending, context)

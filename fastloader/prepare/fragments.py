"""Splits long documents into fragments, so that memory use does not grow with the length of a document.

Cuts are made only where they do not change the tokens.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastloader.prepare.readers.base import SURROGATE, Fault, has_surrogate

FRAGMENT_CHARACTERS = 1 << 18  # minimum length of a fragment, except for a document's last
MAX_UNBROKEN = 1 << 24  # maximum number of characters without a place to cut
_CONTEXT_CHARACTERS = 64

# Safe places to cut: before a space that follows a non-space, or after a single newline that is between a non-space and
# a letter or digit.
_SAFE_CUT = re.compile(r"(?<=\S)(?= )|(?<=\S\n)(?=[^\W_])")


class Fragment(NamedTuple):
    """A document, or a part of one."""

    text: str
    context: str = ""  # the end of the previous fragment; empty in a document's first fragment
    last: bool = True  # whether this fragment ends its document
    turns: tuple[tuple[int, int], ...] | None = None  # for chat: the character ranges of the assistant's turns


def replace_surrogates(text: str) -> str:
    return SURROGATE.sub("\ufffd", text) if has_surrogate(text) else text


def split_document(blocks: Iterable[str], strip: bool) -> Iterator[Fragment]:
    """Yields the fragments of one document, or nothing if it is blank. Block boundaries do not affect them."""
    pending, context, search_from = "", "", FRAGMENT_CHARACTERS
    for block in blocks:
        pending += replace_surrogates(block.lstrip() if strip and not pending and not context else block)
        while match := _SAFE_CUT.search(pending, search_from):
            text, pending, search_from = pending[: match.start()], pending[match.start() :], FRAGMENT_CHARACTERS
            yield Fragment(text, context, False)
            context = text[-_CONTEXT_CHARACTERS:]
        if len(pending) > MAX_UNBROKEN:
            raise Fault(
                "record too large",
                f"found over {MAX_UNBROKEN:,} characters with no break between words. Split the text",
            )
        search_from = max(FRAGMENT_CHARACTERS, len(pending))
    if context or pending.strip():
        yield Fragment(pending.rstrip() if strip else pending, context)

"""Cuts a long document where its tokens do not change, so that memory does not grow with it."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastloader.prepare.readers.base import SURROGATE, Fault, has_surrogate

FRAGMENT = 1 << 18  # characters, at least, before a cut
MAX_RUN = 1 << 24  # characters with no place to cut
_CONTEXT = 64

# Before a space that follows text, or after a lone newline between text and a letter or digit.
_CUT = re.compile(r"(?<=\S)(?= )|(?<=\S\n)(?=[^\W_])")


class Fragment(NamedTuple):
    """A document, or a part of one."""

    text: str
    context: str = ""  # the end of the fragment before; empty in a document's first
    last: bool = True
    turns: tuple[tuple[int, int], ...] | None = None  # in a conversation, the characters to learn


def clean(text: str) -> str:
    return SURROGATE.sub("\ufffd", text) if has_surrogate(text) else text


def fragments(blocks: Iterable[str], strip: bool) -> Iterator[Fragment]:
    """The fragments of one document, however it comes in blocks. There are none if it is blank."""
    held, context, searched = "", "", FRAGMENT
    for block in blocks:
        held += clean(block.lstrip() if strip and not held and not context else block)
        while match := _CUT.search(held, searched):
            text, held, searched = held[: match.start()], held[match.start() :], FRAGMENT
            yield Fragment(text, context, False)
            context = text[-_CONTEXT:]
        if len(held) > MAX_RUN:
            raise Fault("record too large", f"it runs for over {MAX_RUN:,} characters with no break between words")
        searched = max(FRAGMENT, len(held))
    if context or held.strip():
        yield Fragment(held.rstrip() if strip else held, context)

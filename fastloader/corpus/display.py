"""Turns tokens and counts into one line of text for a person to read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.errors import BadValueError
from fastloader.tokenizers import Tokenizer


def escaped(text: str) -> str:
    """Escapes control characters, so that text from a corpus cannot move the cursor or start a new line."""
    return "".join(c if c.isprintable() and c != "\\" else c.encode("unicode_escape").decode() for c in text)


def _decoded(ids: NDArray[Any], tokenizer: Tokenizer) -> str:
    """Decodes `ids`, and shows an id that the tokenizer lacks as `<id N>`."""
    unknown = (ids < 0) | (ids >= tokenizer.vocab_size)
    if not unknown.any():
        try:
            return tokenizer.decode(ids.tolist())
        except BadValueError:  # a gap in the vocabulary
            pass
    if len(ids) == 1:
        return f"<id {ids[0]}>"
    cuts = np.flatnonzero(unknown[1:] | unknown[:-1]) + 1 if unknown.any() else [len(ids) // 2]
    return "".join(_decoded(part, tokenizer) for part in np.split(ids, cuts))


def runs_of(ids: NDArray[Any], mask: NDArray[Any], tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
    """Splits tokens into runs that are all learned or all masked, and decodes each. With no tokenizer, shows ids."""
    cuts = np.flatnonzero(np.diff(mask)) + 1
    return [
        {"learned": bool(flags[0]), "text": _decoded(run, tokenizer) if tokenizer else " ".join(map(str, run))}
        for run, flags in zip(np.split(ids, cuts), np.split(mask, cuts), strict=True)
        if len(run)
    ]


def text_of(runs: list[dict[str, Any]]) -> str:
    """Joins runs into one escaped line, with `[[ ]]` around the text that is not learned."""
    return "".join(("{}" if run["learned"] else "[[{}]]").format(escaped(run["text"])) for run in runs)


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"

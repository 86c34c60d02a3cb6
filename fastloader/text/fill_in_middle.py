"""`FillInMiddle`: moves the middle of some documents to their end, so that a model learns to fill gaps.

A document is cut by characters, and its three parts are tokenized apart. All draws come from one hash of the seed and
the text. A long document is never held: its fragments are read once for the hash, and once more for each part.
"""

import functools
import hashlib
import numbers
import struct
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.errors import BadTypeError, BadValueError
from fastloader.text.fragments import CanCut, Fragment, split_document
from fastloader.tokenizers import Tokenizer

_LEAD = "\U0010fffb"  # a private-use character, which no vocabulary merges with the text after it
_DRAWS = struct.Struct("<4Q")


@dataclass(frozen=True)
class FillInMiddle:
    """For `prepare(fim=)`. It cuts the share `rate` of the documents into a prefix P, a middle M and a suffix S.

    `prefix`, `middle` and `suffix` are the texts of three special tokens. A document becomes
    `<prefix> P <suffix> S <middle> M` or, for the share `suffix_first` of those that are cut,
    `<prefix><suffix> S <middle> P M`.
    """

    prefix: str
    middle: str
    suffix: str
    _: KW_ONLY
    rate: float = 0.5
    suffix_first: float = 0.5

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("rate", "suffix_first"):
                if isinstance(value, bool) or not isinstance(value, numbers.Real):
                    raise BadTypeError(f"{name} must be a number from 0 to 1, but is {value!r}.")
                if not 0 <= float(value) <= 1:
                    raise BadValueError(f"{name} must be from 0 to 1, but is {value!r}.")
                object.__setattr__(self, name, float(value))
            elif not (isinstance(value, str) and value):
                raise BadTypeError(f"{name} must be the text of a special token, but is {value!r}.")


def _special_id(tokenizer: Tokenizer, token: str) -> int:
    """A control character counts as a special token, which gives the byte tokenizer some."""
    is_control = not (token.isprintable() or token.isspace())
    if (found := tokenizer.token_id(token)) is None or not (token in tokenizer.added_tokens or is_control):
        likely = [
            own for own in tokenizer.added_tokens if any(word in own.lower() for word in ("fim", "pre", "suf", "mid"))
        ]
        raise BadValueError(
            f"fim names {token!r}, but the tokenizer {tokenizer.name!r} has no such special token. Name three that it "
            f"has{f', such as {likely[:4]}' * bool(likely)}, or add them to it and pass that tokenizer."
            + " With 'bytes', use control characters: '\\x01' in Python, or $'\\x01' in a shell."
            * (tokenizer.name == "bytes")
        )
    return found


def _texts_between(fragments: Iterable[Fragment], start: int, stop: int) -> Iterator[str]:
    for fragment in fragments:
        yield fragment.text[max(start, 0) : stop]
        start, stop = start - len(fragment.text), stop - len(fragment.text)
        if stop <= 0:
            return


@dataclass(frozen=True)
class Cutter:
    """Applies a `FillInMiddle` with one tokenizer.

    Attributes:
        ids: those of the prefix, middle and suffix tokens.
        start: the start token, if documents get one.
        context: goes before a part that does not start the text, if the tokenizer would give it a leading space.
        leaked: those of the three that the tokenizer finds in ordinary text, by id. Such a text is not cut.
    """

    fim: FillInMiddle
    seed: int
    ids: tuple[int, ...]
    start: tuple[int, ...]
    context: str
    leaked: dict[int, str]

    @staticmethod
    def of(fim: FillInMiddle, seed: int, tokenizer: Tokenizer, bos_id: int | None, eos_id: int | None) -> "Cutter":
        tokens = fim.prefix, fim.middle, fim.suffix
        ids = tuple(_special_id(tokenizer, token) for token in tokens)
        if len(set(ids) - {bos_id, eos_id}) < 3:
            raise BadValueError(
                f"fim names {tokens}. Name three different tokens, other than the start and end tokens."
            )
        word, lead, both, *encoded = (own.tolist() for own in tokenizer.encode(["a", _LEAD, _LEAD + "a", *tokens]))
        leaked = {i: token for i, token, own in zip(ids, tokens, encoded, strict=True) if i in own}
        return Cutter(fim, seed, ids, () if bos_id is None else (bos_id,), _LEAD * (both != lead + word), leaked)

    @functools.cached_property
    def _marks(self) -> list[NDArray[Any]]:
        """The ids before each of the three parts, with the prefix first and then with the suffix first."""
        prefix, middle, suffix = self.ids
        both = (*self.start, prefix), (suffix,), (middle,), (*self.start, prefix, suffix), (middle,), ()
        return [np.array(ids, np.uint32) for ids in both]

    def arranged(self, fragments: Iterable[Fragment], can_cut: CanCut) -> Iterable[Fragment]:
        """Returns a document's fragments as they are, or those of its three parts in their new order."""
        digest, n = hashlib.sha256(self.seed.to_bytes(8, "little")), 0
        for fragment in fragments:
            if self.leaked and any(token in fragment.text for token in self.leaked.values()):
                return fragments
            digest.update(fragment.text.encode())
            n += len(fragment.text)
        chance, order, a, b = _DRAWS.unpack(digest.digest())
        if chance >= self.fim.rate * 2**64:
            return fragments
        a, b, marks = a % (n + 1), b % (n + 1), self._marks
        a, b = (a, b) if a < b else (b, a)
        if order < self.fim.suffix_first * 2**64:
            parts = (marks[3], b, n, False), (marks[4], 0, a, False), (marks[5], a, b, True)
        else:
            parts = (marks[0], 0, a, False), (marks[1], b, n, False), (marks[2], a, b, True)
        if len(text := fragment.text) < n:
            return self._long_parts(fragments, parts, can_cut)
        return [Fragment(text[i:j], self.context if i else "", last, marks=own) for own, i, j, last in parts]

    def _long_parts(
        self, fragments: Iterable[Fragment], parts: Iterable[tuple[NDArray[Any], int, int, bool]], can_cut: CanCut
    ) -> Iterator[Fragment]:
        for marks, start, stop, last in parts:
            for own in split_document(_texts_between(fragments, start, stop), False, can_cut, keep_blank=True):
                if not own.context:
                    own = own._replace(context=self.context if start else "", marks=marks)
                yield own._replace(last=own.last and last)

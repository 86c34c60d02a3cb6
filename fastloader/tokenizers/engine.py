"""One interface over `tokenizers` 1.x and the 0.2x releases that `transformers` pins."""

import copy
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.errors import BadValueError


def is_compiled() -> bool:
    """Whether the installed `tokenizers` is 1.0 or later, which is many times faster than tiktoken."""
    import tokenizers

    return hasattr(tokenizers.Tokenizer, "compile")


def use_one_thread() -> None:
    """Limits `tokenizers` to one thread. Worker processes call this, since other workers use the other cores."""
    import tokenizers

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # what releases before 1.0 obey
    if is_compiled():
        tokenizers.set_max_threads(1)


class Engine:
    """Runs a `tokenizer.json` without padding, truncation or added tokens.

    With `parse_special`, the text of a special token becomes its id. Otherwise it is encoded as ordinary text.
    """

    def __init__(self, definition: str, *, parse_special: bool = False) -> None:
        import tokenizers

        self._options: dict[str, Any] = {"add_special_tokens": False}
        self._compiled = is_compiled()
        self._inner = tokenizers.Tokenizer.from_str(definition)
        if self._compiled:
            self._inner = self._inner.compile()
            self._options |= {"encode_special_tokens": not parse_special, "padding": None, "truncation": None}
        else:
            self._inner.no_padding()
            self._inner.no_truncation()
            self._inner.encode_special_tokens = not parse_special

    def parsing_special(self, definition: str) -> "Engine":
        """Returns this engine with `parse_special`. From 1.0 that is an option of each call, so nothing is built."""
        if not self._compiled:
            return Engine(definition, parse_special=True)
        other = copy.copy(self)
        other._options = self._options | {"encode_special_tokens": False}
        return other

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        encode = self._inner.encode_batch if self._compiled else self._inner.encode_batch_fast
        try:
            encodings = encode(list(texts), **self._options)
        except Exception as error:  # `tokenizers` raises plain `Exception`
            if "unk" not in str(error).lower():
                raise
            raise BadValueError(
                f"The tokenizer has no token for some of the text ({error}). Give its model an unk_token, and add "
                "that token to the model's vocabulary, as a trainer's special_tokens= does."
            ) from None
        return [np.from_dlpack(e.ids_dlpack) if self._compiled else np.array(e.ids, np.int64) for e in encodings]

    def decode(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._inner.get_vocab())

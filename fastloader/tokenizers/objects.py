"""Turns another library's tokenizer object into the files that a corpus stores. It imports none of those libraries."""

import base64
import json
import os
import sys
from typing import Any, Protocol

from fastloader.errors import BadTypeError, BadValueError
from fastloader.tokenizers.huggingface import CONFIG, DEFINITION
from fastloader.tokenizers.ranks import ENCODING_FILE, RANK_FILE


class _Decodes(Protocol):
    def decode(self, *args: Any, **options: Any) -> Any: ...


class _Serializes(Protocol):
    def to_str(self) -> str: ...


TokenizerLike = str | os.PathLike[str] | _Decodes | _Serializes  # what `tokenizer=` takes


def is_object_name(name: str) -> bool:
    """Whether a recorded name is that of an object, which only its stored files can bring back."""
    return name.startswith("<") and name.endswith(">")


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _definition(tokenizer: Any) -> bytes:
    """Leaves out padding and truncation, which are never applied, and which `transformers` sets anew in each call."""
    try:
        definition = json.loads(tokenizer.to_str())
    except Exception as error:  # `tokenizers` raises plain `Exception`
        raise BadValueError(
            f"The tokenizer cannot be stored ({error}). Replace its parts in Python with built-in ones."
        ) from None
    return json.dumps(definition | {"padding": None, "truncation": None}).encode()


def files_of(tokenizer: Any) -> tuple[str, dict[str, bytes]]:
    """Returns the name and the files that `tokenizer_from_files` takes."""
    if _is_a(tokenizer, "tiktoken", "Encoding"):
        ranks = sorted((rank, base64.b64encode(word)) for word, rank in tokenizer._mergeable_ranks.items())
        rest = {"pattern": tokenizer._pat_str, "special_tokens": tokenizer._special_tokens}
        return f"<tiktoken.Encoding {tokenizer.name}>", {
            RANK_FILE: b"".join(b"%b %d\n" % (word, rank) for rank, word in ranks),
            ENCODING_FILE: json.dumps(rest, sort_keys=True).encode(),
        }
    if _is_a(tokenizer, "tokenizers", "Tokenizer") or _is_a(tokenizer, "tokenizers.implementations", "BaseTokenizer"):
        return "<tokenizers.Tokenizer>", {DEFINITION: _definition(tokenizer)}
    if _is_a(backend := getattr(tokenizer, "backend_tokenizer", None), "tokenizers", "Tokenizer"):
        config = {**tokenizer.special_tokens_map, "chat_template": tokenizer.chat_template}
        return f"<{type(tokenizer).__name__} {tokenizer.name_or_path}".rstrip() + ">", {
            DEFINITION: _definition(backend),
            CONFIG: json.dumps(config, sort_keys=True, default=str).encode(),
        }
    raise BadTypeError(
        "tokenizer must be a name, a path, a tokenizers.Tokenizer, a tiktoken.Encoding or a transformers tokenizer "
        f"that has a backend_tokenizer, but is a {type(tokenizer).__name__}. "
        + ("Pass its .tokenizer." if hasattr(tokenizer, "tokenizer") else "Pass the path of its tokenizer.json.")
    )

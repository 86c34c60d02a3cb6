"""Loads tiktoken encodings by name or from a rank file, and `gpt2` from its Hugging Face files."""

import base64
import hashlib
import json
import logging
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastloader.errors import BadValueError, MissingFileError
from fastloader.tokenizers.base import COMMON_TOKENS, Tokenizer, vocabulary_digest
from fastloader.tokenizers.engine import Engine, is_compiled
from fastloader.tokenizers.hub import OFFLINE_REMEDY, fetch

_END_OF_TEXT = "<|endoftext|>"
_DOWNLOAD_SECONDS = 60

_R50K = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""
_CL100K = (
    r"""'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"""
    r"""|\s++$|\s*[\r\n]|\s+(?!\S)|\s"""
)
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A rank file stores neither the splitting pattern nor the end token, so they are listed here as name: (pattern, number
# of ranks, id of the end token).
FAMILIES = {
    "gpt2": (_R50K, 50256, 50256),
    "r50k_base": (_R50K, 50256, 50256),
    "p50k_base": (_R50K, 50280, 50256),
    "cl100k_base": (_CL100K, 100256, 100257),
    "o200k_base": (_O200K, 199998, 199999),
}
_GPT2_FILES = {  # the SHA-256 hashes that tiktoken pins
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
}
_GPT2_VOCABULARY = "08f8f6dd8cd5c8a2cbde73c001e63acca2f66f142d2a289a37921fb0f737e770"
RANK_FILE, ENCODING_FILE = "ranks.tiktoken", "encoding.json"  # the second has an object's pattern and special tokens
_OWN_PATTERN = "Most models have their own, and another gives other ids: pass the model's tokenizer.json instead."

# Hugging Face's files write printable bytes as themselves, and the other bytes as U+0100 and up.
_STAND_INS = {byte: 256 + i for i, byte in enumerate(b for b in range(256) if b == 32 or not chr(b).isprintable())}

# tiktoken's regex engine panics at about a million whitespace characters in a row.
_LONG_WHITESPACE = re.compile(r"(?<!\s)\s{100000}")


class Tiktoken(Tokenizer):
    """Produces the same ids as tiktoken's `encode_ordinary`, from a splitting pattern and BPE ranks."""

    def __init__(self, name: str, pattern: str, ranks: dict[bytes, int], specials: dict[str, int]) -> None:
        self.name, self._pattern, self._ranks, self._specials = name, pattern, ranks, specials
        self.eos_id, self.bos_id = (
            next((specials[token] for token in COMMON_TOKENS[role] if token in specials), None)
            for role in ("eos_token", "bos_token")
        )
        self.vocab_size = max(*ranks.values(), *specials.values()) + 1
        self.digest = hashlib.sha256(repr((pattern, ranks)).encode()).hexdigest()

    @cached_property
    def vocabulary(self) -> str:
        words = {word.decode("latin-1").translate(_STAND_INS): rank for word, rank in self._ranks.items()}
        return vocabulary_digest(words | self._specials)

    def _build(self, pattern: str) -> Any:
        import tiktoken

        return tiktoken.Encoding(self.name, pat_str=pattern, mergeable_ranks=self._ranks, special_tokens=self._specials)

    @cached_property
    def encoding(self) -> Any:
        return self._build(self._pattern)

    @cached_property
    def _bpe_only(self) -> Any:
        return self._build(r"[\s\S]+")

    def _encode(self, text: str) -> NDArray[Any]:
        if len(text) < 100_000 or not _LONG_WHITESPACE.search(text):
            return np.asarray(self.encoding.encode_to_numpy(text, disallowed_special=()))
        import regex

        # Split the text with `regex` instead, and use tiktoken only for the BPE merges within each word.
        words = regex.finditer(self._pattern.replace("+$", r"+\Z"), text)
        return np.array([i for word in words for i in self._bpe_only.encode_ordinary(word[0])], np.uint32)

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        return [self._encode(text) for text in texts]

    def decode(self, ids: list[int]) -> str:
        try:
            return str(self.encoding.decode(ids))
        except KeyError as error:
            raise BadValueError(f"{self.name} cannot decode these ids ({error}). Check the tokenizer.") from None

    @property
    def added_tokens(self) -> list[str]:
        return list(self._specials)

    def token_id(self, token: str) -> int | None:
        return self._specials.get(token, super().token_id(token))


class Gpt2(Tiktoken):
    """tiktoken's `gpt2`. Uses `tokenizers` 1.0 or later if installed, which gives the same ids much faster."""

    def __init__(self) -> None:
        self.name = self.digest = "gpt2"
        self.vocabulary = _GPT2_VOCABULARY
        self._pattern, self._specials = _R50K, {_END_OF_TEXT: 50256}
        self.eos_id = self.bos_id = 50256
        self.vocab_size = 50257
        self._merges, self._vocab = (self._file(name) for name in _GPT2_FILES)

    @cached_property
    def _engine(self) -> Engine | None:
        if is_compiled():
            level = '{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true}'
            pairs = json.dumps(self._merges.split("\n")[1:-1], ensure_ascii=False)
            model = f'{{"type": "BPE", "vocab": {self._vocab}, "merges": {pairs}}}'
            return Engine(f'{{"version": "1.0", "added_tokens": [], "pre_tokenizer": {level}, "model": {model}}}')
        return None

    @staticmethod
    def _file(name: str) -> str:
        path = fetch("openai-community/gpt2", name)
        if path is None or hashlib.sha256(data := path.read_bytes()).hexdigest() != _GPT2_FILES[name]:
            raise BadValueError(f"{path or name} does not match GPT-2's {name}. Delete it to download it again.")
        return data.decode()

    @cached_property
    def _ranks(self) -> dict[bytes, int]:  # type: ignore[override]
        to_byte = {stand_in: byte for byte, stand_in in _STAND_INS.items()}
        words = json.loads(self._vocab).items()
        return {word.translate(to_byte).encode("latin-1"): rank for word, rank in words if word != _END_OF_TEXT}

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        return self._engine.encode(texts) if self._engine else super().encode(texts)


def load_encoding(name: str) -> Tiktoken:
    """Loads a tiktoken encoding by name. Its download has no timeout, so it runs on a thread we can abandon."""
    import tiktoken

    result: Future[Any] = Future()

    def download() -> None:
        try:
            result.set_result(tiktoken.get_encoding(name))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=download, daemon=True).start()
    try:
        encoding = result.result(_DOWNLOAD_SECONDS)
    except Exception as error:
        raise MissingFileError(
            f"Cannot download the vocabulary of {name!r} ({type(error).__name__}). {OFFLINE_REMEDY}"
        ) from error
    return Tiktoken(name, encoding._pat_str, encoding._mergeable_ranks, encoding._special_tokens)


def _parse_ranks(path: object, data: bytes) -> dict[bytes, int]:
    lines = data.removeprefix(b"\xef\xbb\xbf").splitlines()
    ranks = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                word, rank = line.split()
                ranks[base64.b64decode(word, validate=True)] = int(rank)
            except ValueError:
                raise BadValueError(
                    f"{path}, line {number}: expected base64 and a rank. Pass a tiktoken rank file or a tokenizer.json."
                ) from None
    values = set(ranks.values())
    if len(values) < len(ranks) or any(bytes([i]) not in ranks for i in range(256)) or min(values) < 0:
        raise BadValueError(f"{path} must have a rank for all 256 bytes, and no repeated ranks. Fix or copy it again.")
    return ranks


def stored_encoding(name: str, files: Mapping[str, bytes]) -> Tiktoken:
    rest = json.loads(files[ENCODING_FILE])
    tokenizer = Tiktoken(name, rest["pattern"], _parse_ranks(name, files[RANK_FILE]), rest["special_tokens"])
    tokenizer.files = dict(files)
    return tokenizer


def parse_rank_file(path: PurePath, data: bytes, family: str | None, *, warn: bool = False) -> Tiktoken:
    values = set((ranks := _parse_ranks(path, data)).values())
    by_size = (name for name, (_, size, _) in FAMILIES.items() if size == len(ranks))
    if (family := family or (path.stem if path.stem in FAMILIES else next(by_size, None))) is None:
        raise BadValueError(
            f"{path} has {len(ranks)} ranks, which matches no known encoding, so its splitting pattern is unknown. "
            f"{_OWN_PATTERN} Only if the model's code has the very pattern of one of {', '.join(FAMILIES)}, name that "
            f"after a colon, as in {path}:NAME."
        )
    pattern, size, end = FAMILIES[family]
    if warn and size != len(ranks):
        message = "%s is not the vocabulary of %s, but is split by its pattern. %s"
        logging.getLogger("fastloader").warning(message, path, family, _OWN_PATTERN)
    end = end if size == len(ranks) and end not in values else max(values) + 1
    tokenizer = Tiktoken(f"{path}:{family}", pattern, ranks, {_END_OF_TEXT: end})
    tokenizer.files = {RANK_FILE: data}
    return tokenizer

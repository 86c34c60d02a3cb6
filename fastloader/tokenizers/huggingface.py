"""Loads Hugging Face tokenizers from a `tokenizer.json`, its folder, or the name of a repository."""

import contextlib
import hashlib
import json
import logging
import string
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fastloader.errors import BadValueError, MissingFileError, file_errors
from fastloader.tokenizers.base import COMMON_TOKENS, Tokenizer, vocabulary_digest
from fastloader.tokenizers.engine import Engine
from fastloader.tokenizers.hub import fetch

DEFINITION, CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_TOKEN_MAP, _TOOL_TEMPLATE = "special_tokens_map.json", "additional_chat_templates/tool_use.jinja"
OTHER_FILES = CONFIG, _TOKEN_MAP, _TEMPLATE, _TOOL_TEMPLATE

# Inside the text of a special token, this private-use character keeps it ordinary text. See `chat_engine`.
ESCAPE = "\U0010fffa"
_MAX_UNUSED_IDS = 1 << 16
_COMMON_CHARACTERS = string.ascii_letters + string.digits + string.punctuation + "\xe9\u044f\u2019\u4e2d\U0001f600"
_WORD_MARKS = " \u2581\u0120"  # how a space before a word is written

Find = Callable[[str], tuple[object, bytes] | None]  # from a standard file name to that file's path and content


def _read(path: Path | None) -> tuple[object, bytes] | None:
    with file_errors(path):
        return None if path is None else (path, path.read_bytes())


def on_hub(repository: str) -> Find:
    return lambda name: _read(fetch(repository, name))


def beside(definition: Path) -> Find:
    def find(name: str) -> tuple[object, bytes] | None:
        path = definition if name == DEFINITION else definition.parent / name
        return _read(path) if path.is_file() else None

    return find


def _parse_object(path: object, data: bytes) -> dict[str, Any]:
    try:
        return {**json.loads(data)}
    except (ValueError, TypeError) as error:
        raise BadValueError(f"{path} is not a JSON object ({error}). Copy it again.") from None


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    return {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


class HuggingFace(Tokenizer):
    def __init__(self, name: str, find: Find) -> None:
        self.name, self._find = name, find
        if (file := find(DEFINITION)) is None:
            raise MissingFileError(f"The repository {name!r} has no tokenizer.json. Use a repository that has one.")
        definition, self._files = _parse_object(*file), {DEFINITION: file[1]}
        try:
            if definition["model"].get("dropout"):  # BPE dropout would make the ids random
                definition["model"]["dropout"] = None
            self._definition = json.dumps(definition)
            self._engine = Engine(self._definition)
        except Exception as error:  # `tokenizers` raises plain `Exception`
            raise BadValueError(f"{file[0]} is not a usable tokenizer.json ({error}). Pass a valid one.") from None
        self._ids = self._engine.vocabulary()
        if not self._ids:
            raise BadValueError(f"The tokenizer {name!r} has no tokens. Train it, or load one that has been trained.")
        self._listed_ids = self._ids  # without the tokens that only the config defines
        self.digest = hashlib.sha256(self._definition.encode()).hexdigest()
        model = definition["model"]
        self._unknown_id = self._ids.get(model.get("unk_token"), model.get("unk_id"))
        self._may_drop = "merges" in model and model.get("unk_token") is None

        self._config: dict[str, Any] = {}
        if config := find(CONFIG):
            self._config, self._files[CONFIG] = _parse_object(*config), config[1]
        self._add_configured_tokens(definition)
        self.vocab_size = max(self._ids.values()) + 1
        self._added = definition.get("added_tokens") or ()
        self.special_tokens = [token["content"] for token in self._added if token.get("special")]
        # For example {"eos_token": "</s>"}. Chat templates refer to these tokens by name.
        self.named_tokens = _named_tokens(self._config)
        if not {"eos_token", "bos_token"} <= self.named_tokens.keys() and (
            token_map := self._find_optional(_TOKEN_MAP)
        ):
            self.named_tokens = _named_tokens(_parse_object(*token_map)) | self.named_tokens
            self._files[_TOKEN_MAP] = token_map[1]
        self.eos_id, self.bos_id = self._special_id("eos_token"), self._special_id("bos_token")

    def _add_configured_tokens(self, definition: dict[str, Any]) -> None:
        """Adds the tokens that only the config's `added_tokens_decoder` defines, as `transformers` does."""
        listed = definition.get("added_tokens") or []
        known, size, added = {token["content"] for token in listed}, max(self._ids.values()) + 1, {}
        entries = self._config.get("added_tokens_decoder")
        for key, entry in entries.items() if isinstance(entries, dict) else ():
            text = entry.get("content") if isinstance(entry, dict) else None
            if not (key.isdecimal() and isinstance(text, str) and text) or text in known:
                continue
            if self._ids.get(text) == int(key) or (text not in self._ids and 0 <= int(key) - size < _MAX_UNUSED_IDS):
                added[int(key)] = entry
            else:
                message = "%s of %r gives %r the id %s, which does not fit %s. It is not used."
                logging.getLogger("fastloader").warning(message, CONFIG, self.name, text, key, DEFINITION)
        if not added:
            return
        # The library numbers added tokens one after another, so gaps are filled.
        gaps = {i: {"content": f"<unused {i}{ESCAPE}>", "special": True} for i in range(size, max(added))}
        flags = "single_word", "lstrip", "rstrip", "normalized", "special"
        definition["added_tokens"] = listed + [
            {"id": i, "content": entry["content"], **{flag: bool(entry.get(flag)) for flag in flags}}
            for i, entry in sorted((gaps | added).items())
        ]
        self._definition = json.dumps(definition)
        self._engine = Engine(self._definition)
        self._ids = self._engine.vocabulary()
        if not all(entry.get("special") for entry in added.values()):  # special tokens do not change ordinary text
            self.digest = hashlib.sha256(self._definition.encode()).hexdigest()

    def _find_optional(self, name: str) -> tuple[object, bytes] | None:
        with contextlib.suppress(MissingFileError):  # offline, and the cache does not record whether the file exists
            return self._find(name)
        return None

    @cached_property
    def vocabulary(self) -> str:
        return vocabulary_digest(self._listed_ids)

    @cached_property
    def files(self) -> dict[str, bytes]:
        template = self._find_optional(_TEMPLATE)
        return {**self._files, _TEMPLATE: template[1]} if template else self._files

    @cached_property
    def leaked_tokens(self) -> dict[int, str]:
        """Some models, such as T5's, list their special tokens in the ordinary vocabulary too."""
        encoded = zip(self.special_tokens, self.encode(self.special_tokens), strict=True)
        return {
            self._ids[token]: token
            for token, ids in encoded
            if self._ids[token] in ids or self._ids[token] == self._unknown_id
        }

    @cached_property
    def dropped_characters(self) -> str:
        """A BPE model with no unknown token leaves out what its vocabulary lacks, with no error."""
        if not self._may_drop:
            return ""
        decoded = (self.decode(ids.tolist()).strip(_WORD_MARKS) for ids in self.encode(_COMMON_CHARACTERS))
        return "".join(c for c, text in zip(_COMMON_CHARACTERS, decoded, strict=True) if not text or "\ufffd" in text)

    @property
    def added_tokens(self) -> list[str]:
        return [token["content"] for token in self._added]

    def _special_id(self, role: str) -> int | None:
        candidates = [self.named_tokens[role]] if role in self.named_tokens else []
        candidates += [token for token in COMMON_TOKENS[role] if token in self.special_tokens]
        return self.token_id(candidates[0]) if candidates else None

    def token_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        return self._engine.encode(texts)

    def decode(self, ids: list[int]) -> str:
        return self._engine.decode(ids)

    def chat_engine(self, *, has_escapes: bool) -> Engine:
        """Returns an engine that turns the text of a special token into its id, for rendered chat templates.

        With `has_escapes`, it removes `ESCAPE` after it has looked for special tokens.
        """
        if not has_escapes:
            return self._engine.parsing_special(self._definition)
        definition = json.loads(self._definition)
        steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}, definition.get("normalizer")]
        definition["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        for token in definition["added_tokens"]:
            token["normalized"] = token["normalized"] and not token["special"]
        return Engine(json.dumps(definition), parse_special=True)

    def chat_templates(self) -> dict[str, str]:
        """Returns templates by name, such as "default" or "tool_use". As in `transformers`, files override config."""
        listed = self._config.get("chat_template")
        if file := self._find_optional(_TEMPLATE):
            files = {"default": file, "tool_use": self._find_optional(_TOOL_TEMPLATE)}
            return {name: found[1].decode("utf-8-sig", "replace") for name, found in files.items() if found}
        if isinstance(listed, list):
            return {entry["name"]: entry["template"] for entry in listed}
        if listed is None:
            try:
                self._find(_TEMPLATE)
            except MissingFileError as error:
                raise BadValueError(
                    f"The tokenizer {self.name!r} has no chat template in {CONFIG}, and none in a file that can be "
                    f"fetched. Give one with chat_template= (--chat-template). {str(error).partition('. Check')[0]}"
                ) from None
        return listed if isinstance(listed, dict) else {"default": listed} if listed else {}

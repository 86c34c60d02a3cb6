"""Hugging Face tokenizers, from a `tokenizer.json`, its folder, or the name of a repository."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fastloader.errors import BadValueError, MissingFileError, file_errors
from fastloader.tokenizers.base import Tokenizer
from fastloader.tokenizers.engine import Engine
from fastloader.tokenizers.hub import fetch

# Common special tokens, tried in order if no `tokenizer_config.json` defines the token.
_COMMON_TOKENS = {
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"),
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "[BOS]", "[CLS]", "<|endoftext|>"),
}


def _read(path: Path) -> str:
    with file_errors(path):
        return path.read_text("utf-8-sig", "replace")


def _read_object(path: Path) -> dict[str, Any]:
    with file_errors(path):
        data = path.read_bytes()
    try:
        return {**json.loads(data)}
    except (ValueError, TypeError) as error:
        raise BadValueError(f"{path} is not a JSON object ({error}). Copy it again.") from None


class HuggingFace(Tokenizer):
    def __init__(self, name: str, file: Path | None) -> None:
        self.name, self._folder = name, file and file.parent
        if (file := file or self._find("tokenizer.json")) is None:
            raise MissingFileError(f"The repository {name!r} has no tokenizer.json. Use a repository that has one.")
        definition = _read_object(file)
        try:
            if definition["model"].get("dropout"):  # BPE dropout would make the ids random
                definition["model"]["dropout"] = None
            self._definition = json.dumps(definition)
            self._engine = Engine(self._definition)
        except Exception as error:  # `tokenizers` raises plain `Exception`
            raise BadValueError(f"{file} is not a usable tokenizer.json ({error}). Pass a valid one.") from None
        self._vocabulary = self._engine.vocabulary()
        self.vocab_size = max(self._vocabulary.values()) + 1
        self.special_tokens = [t["content"] for t in definition.get("added_tokens") or () if t.get("special")]
        self.digest = hashlib.sha256(self._definition.encode()).hexdigest()

        self._config: dict[str, Any] = {}
        if config := self._find("tokenizer_config.json"):
            self._config = _read_object(config)
        # For example {"eos_token": "</s>"}. Chat templates refer to these tokens by name.
        self.named_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self._config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        self.eos_id, self.bos_id = self._special_id("eos_token"), self._special_id("bos_token")

    def _find(self, filename: str) -> Path | None:
        if self._folder is None:
            return fetch(self.name, filename)
        return path if (path := self._folder / filename).is_file() else None

    def _special_id(self, role: str) -> int | None:
        candidates = [self.named_tokens[role]] if role in self.named_tokens else []
        candidates += [token for token in _COMMON_TOKENS[role] if token in self.special_tokens]
        return self.token_id(candidates[0]) if candidates else None

    def token_id(self, token: str) -> int | None:
        return self._vocabulary.get(token)

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        return self._engine.encode(texts)

    def decode(self, ids: list[int]) -> str:
        return self._engine.decode(ids)

    @cached_property
    def engine_with_special_tokens(self) -> Engine:
        """An engine that turns the text of a special token into its id, for rendered chat templates."""
        return Engine(self._definition, parse_special=True)

    def chat_template(self) -> str | None:
        """Returns the chat template. As in `transformers`, `chat_template.jinja` overrides the configuration's."""
        template = self._config.get("chat_template")
        try:
            if path := self._find("chat_template.jinja"):
                return _read(path)
        except MissingFileError:  # offline, and the cache does not record whether the file exists
            if template is None:
                raise
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}.get("default")
        return template

"""Checks the fine-tuning options of `prepare`, and describes them for the manifest."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastloader.errors import BadTypeError, BadValueError, file_errors
from fastloader.text.fields import check_switches
from fastloader.tokenizers import Tokenizer
from fastloader.tokenizers.huggingface import HuggingFace

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_MAX_RECORDED_CHARACTERS = 200


def _template_text(given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        raise BadTypeError(f"chat_template must be Jinja text or a file's path, but is a {type(given).__name__}.")
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    with file_errors(path := Path(given).expanduser(), "Give chat_template a template's text, or its file's path."):
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise BadValueError(f"The chat template {path} is not UTF-8 ({error}). Save it as UTF-8.") from None


def _options_text(given: Any) -> str:
    try:
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise TypeError
        text = json.dumps(dict(given))
    except (TypeError, ValueError):
        raise BadTypeError(f"template_options must be a dict of names and JSON values, but is {given!r}.") from None
    if taken := [name for name in RESERVED_VARIABLES if name in given]:
        raise BadValueError(f"template_options sets {taken[0]!r}, which is set for each record. Remove it.")
    return text


@dataclass(frozen=True)
class Tuning:
    """The checked options; build it with `checked`. It holds the templates' text, so workers need no file.

    Attributes:
        template: the chat template's text. None with `mask_prompt`, or until `with_templates` finds the tokenizer's.
        tool_template: the tokenizer's template named `tool_use`, if it has one.
        options: `template_options`, as JSON.
        eos_token: the user's `eos_token=`, if any. It closes replies if the template does not.
    """

    chat: bool
    preferences: bool
    template: str | None
    options: str
    eos_token: str | None
    mask_prompt: bool
    escape_special_tokens: bool
    tool_template: str | None = None
    prompts: bool = False

    @property
    def reads_text(self) -> bool:
        """False if only `preferences` is set, so that the records must be pairs of ids."""
        return self.chat or self.mask_prompt or self.prompts

    @property
    def named(self) -> str:
        """The options that ask for fine-tuning records, for error messages."""
        names = "chat", "mask_prompt", "preferences", "prompts"
        return " and ".join(f"{name}=True" for name in names if getattr(self, name))

    @staticmethod
    def checked(
        *,
        chat: Any,
        mask_prompt: Any,
        preferences: Any,
        chat_template: Any,
        template_options: Any,
        eos_token: Any,
        escape_special_tokens: Any = False,
        prompts: Any = False,
    ) -> "Tuning | None":
        """Checks the arguments of `prepare`. Returns None if they ask for plain text."""
        escapes = escape_special_tokens
        check_switches(chat=chat, mask_prompt=mask_prompt, preferences=preferences, escape_special_tokens=escapes)
        check_switches(prompts=prompts)
        if prompts and preferences:
            raise BadValueError(
                "prompts=True leaves off both sides of a pair, and keeps its prompt. Remove preferences=True."
            )
        if chat and mask_prompt:
            raise BadValueError(
                "chat=True already masks the prompt. Remove mask_prompt=True, or for no template, chat."
            )
        for_chat = {"chat_template": chat_template, "template_options": template_options}
        for name, value in (for_chat | {"escape_special_tokens": escapes or None}).items():
            if value is not None and not chat:
                raise BadValueError(f"{name} is only used with chat=True (--chat). Pass that too.")
        if not (chat or mask_prompt or preferences or prompts):
            return None
        template = None if chat_template is None else _template_text(chat_template)
        options = _options_text({} if template_options is None else template_options)
        tuning = Tuning(bool(chat), bool(preferences), template, options, eos_token, bool(mask_prompt), bool(escapes))
        return replace(tuning, prompts=bool(prompts))

    def with_bos_token(self, token: str) -> "Tuning":
        """Gives the chat template its variable `bos_token`, since only the template may add a start token."""
        if "bos_token" not in (self.template or ""):
            raise BadValueError(
                "Cannot use bos_token=: the chat template does not read it. Remove that option, or start "
                "chat_template= with {{ bos_token }}."
            )
        return replace(self, options=json.dumps(json.loads(self.options) | {"bos_token": token}))

    def with_templates(self, tokenizer: Tokenizer) -> "Tuning":
        if not self.chat or (self.template is not None and isinstance(tokenizer, HuggingFace)):
            return self
        if not isinstance(tokenizer, HuggingFace):
            raise BadValueError(
                f"chat=True needs a Hugging Face tokenizer, to run a chat template, and {tokenizer.name!r} is not one. "
                "Pass one such as 'HuggingFaceTB/SmolLM2-135M-Instruct' or, with chat_template=, "
                "'openai-community/gpt2'. To use no template, pass mask_prompt=True in place of chat."
            )
        if not (templates := tokenizer.chat_templates()).get("default"):
            raise BadValueError(
                f"chat=True needs a chat template, and the tokenizer {tokenizer.name!r} has none. Give one with "
                "chat_template= (--chat-template), or pass the tokenizer of an instruction-tuned model."
            )
        return replace(self, template=templates["default"], tool_template=templates.get("tool_use"))


def records_within(max_documents: int | None, tuning: Tuning | None) -> int | None:
    """Converts `max_documents` to a limit on records. A preference pair is two documents, and is never split."""
    if max_documents is None or not (tuning and tuning.preferences):
        return max_documents
    if max_documents < 2:
        raise BadValueError(f"max_documents is {max_documents}, but one preference pair is 2 documents. Raise it.")
    return max_documents // 2


def _recorded(template: str | None) -> str | None:
    if template is None or len(template) <= _MAX_RECORDED_CHARACTERS:
        return template
    return f"sha256:{hashlib.sha256(template.encode(errors='replace')).hexdigest()}"


def settings_of(tuning: Tuning | None) -> dict[str, Any]:
    """Returns the fine-tuning settings that the manifest records."""
    if tuning is None:
        return {"chat": False}
    rare = {"tool_use_template": _recorded(tuning.tool_template), "escape_special_tokens": tuning.escape_special_tokens}
    rare["prompts"] = tuning.prompts
    return {
        "chat": tuning.chat,
        "mask_prompt": tuning.mask_prompt,
        "preferences": tuning.preferences,
        "chat_template": _recorded(tuning.template),
        "template_options": json.loads(tuning.options),
    } | {name: value for name, value in rare.items() if value}

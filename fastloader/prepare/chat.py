"""Renders conversations with a tokenizer's chat template, and locates the assistant's turns for the loss mask.

Few templates mark those turns with generation tags, so the tags are ignored. Instead, the conversation is rendered
again with one turn replaced by a marker. The text that differs between the two renderings is that turn.
"""

import datetime
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from fastloader.errors import BadValueError
from fastloader.prepare.fragments import MAX_UNBROKEN, Fragment, replace_surrogates
from fastloader.prepare.readers.base import Fault
from fastloader.tokenizers import Tokenizer
from fastloader.tokenizers.huggingface import HuggingFace

_MARKER = "\U0010fffd\U0010fffc"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_FIXED_DATE = datetime.datetime(2025, 1, 1)  # fixed, so that the same input always gives the same corpus


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML characters. Models are trained on unescaped JSON."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _no_mask(turn: int, why: str) -> Fault:
    return Fault(
        "no mask", f"the mask of message {turn} cannot be derived: the chat template {why}. Use another template"
    )


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        import jinja2
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        if not isinstance(tokenizer, HuggingFace) or not (source := tokenizer.chat_template()):
            raise BadValueError(
                f"chat=True needs a chat template, and the tokenizer {tokenizer.name!r} has none. Pass the tokenizer "
                "of an instruction-tuned model, such as 'HuggingFaceTB/SmolLM2-135M-Instruct'."
            )
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": _FIXED_DATE.strftime,
            **tokenizer.named_tokens,
        }
        source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise BadValueError(
                f"The chat template of {tokenizer.name!r} is broken ({error}). Fix the template."
            ) from None
        special_tokens = sorted(tokenizer.special_tokens, key=len, reverse=True)
        self._stop = re.compile(rf"\s*(?:{'|'.join(map(re.escape, special_tokens)) or '(?!)'})")

    def _render(self, messages: list[dict[str, Any]], tools: Any, prompt: bool = False) -> str:
        try:
            return self._template.render(messages=messages, tools=tools, documents=None, add_generation_prompt=prompt)
        except Exception as error:  # a template can raise any exception
            raise Fault("refused by the chat template", f"{type(error).__name__}: {error}. Fix the record") from None

    def _turn_range(self, messages: list[dict[str, Any]], tools: Any, i: int, text: str) -> tuple[int, int]:
        """Returns the character range of assistant message `i` in `text`, including its stop token."""
        marked = [*messages[:i], {"role": "assistant", "content": _MARKER}, *messages[i + 1 :]]
        head, *tails = self._render(marked, tools).split(_MARKER)
        if len(tails) != 1:
            raise _no_mask(i, "does not render the turn exactly once")
        if i and not text.startswith(head):  # reasoning or tool calls may change how the turn opens
            head = self._render(messages[:i], tools, prompt=True)
        end = len(text) - len(tails[0])
        if not text.startswith(head) or not text.endswith(tails[0]) or end < len(head):
            raise _no_mask(i, "lets the turn's content change the text around it")
        if not (stop := self._stop.match(text, end)):
            raise _no_mask(i, "does not end the turn with a stop token")
        return len(head), stop.end()

    def render(self, raw_messages: Any, tools: Any) -> list[Fragment]:
        """Returns a list of one fragment that holds the conversation, or an empty list if it has no messages."""
        if raw_messages is None or (isinstance(raw_messages, list) and not raw_messages):
            return []
        if not isinstance(raw_messages, list) or not all(
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str) or message.get("tool_calls"))
            for message in raw_messages
        ):
            raise Fault(
                "bad messages",
                f"expected a list of dicts with a string role and content, not {raw_messages!r:.80}. Fix the record",
            )
        # Parquet and Arrow give every message every key, with None for missing values. Drop those.
        messages = [{"content": "", **{k: v for k, v in message.items() if v is not None}} for message in raw_messages]
        tools = tools if isinstance(tools, list) and tools else None
        if len(text := self._render(messages, tools)) > MAX_UNBROKEN:
            raise Fault("record too large", f"the limit is {MAX_UNBROKEN:,} characters. Split the conversation")
        turns = [self._turn_range(messages, tools, i, text) for i, m in enumerate(messages) if m["role"] == "assistant"]
        if not turns:
            roles = sorted({message["role"] for message in messages})
            raise Fault(
                "no assistant turn",
                f"the roles are {roles}, so there is nothing to train on. Add an 'assistant' message or rename a role",
            )
        return [Fragment(replace_surrogates(text), turns=tuple(turns))]

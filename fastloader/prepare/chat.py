"""Renders conversations with a tokenizer's chat template, and finds what the assistant said.

Few templates mark that with generation tags, so the tags are ignored. Instead the conversation is
rendered again with one turn replaced by a marker: what differs is that turn.
"""

import datetime
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from fastloader.errors import BadValueError
from fastloader.prepare.fragments import MAX_RUN, Fragment, clean
from fastloader.prepare.readers.base import Fault
from fastloader.tokenizers import Tokenizer
from fastloader.tokenizers.huggingface import HuggingFace

_MARKER = "\U0010fffd\U0010fffc"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_TODAY = datetime.datetime(2025, 1, 1)  # fixed, so that the same input always gives the same corpus


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model saw in training."""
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
                f"chat=True needs a chat template, and the tokenizer {tokenizer.name!r} has none. Pass an instruction "
                "model's, such as 'HuggingFaceTB/SmolLM2-135M-Instruct'."
            )
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime, **tokenizer.named_tokens}
        source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise BadValueError(f"The chat template of {tokenizer.name!r} is broken ({error}). Mend it.") from None
        controls = sorted(tokenizer.controls, key=len, reverse=True)
        self._stop = re.compile(rf"\s*(?:{'|'.join(map(re.escape, controls)) or '(?!)'})")

    def _render(self, messages: list[dict[str, Any]], tools: Any, prompt: bool = False) -> str:
        try:
            return self._template.render(messages=messages, tools=tools, documents=None, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program
            raise Fault("refused by the chat template", f"{type(error).__name__}: {error}. Mend the record") from None

    def _turn(self, messages: list[dict[str, Any]], tools: Any, i: int, text: str) -> tuple[int, int]:
        marked = [*messages[:i], {"role": "assistant", "content": _MARKER}, *messages[i + 1 :]]
        head, *tails = self._render(marked, tools).split(_MARKER)
        if len(tails) != 1:
            raise _no_mask(i, "does not show the turn exactly once")
        if i and not text.startswith(head):  # reasoning or tool calls may change how the turn opens
            head = self._render(messages[:i], tools, prompt=True)
        end = len(text) - len(tails[0])
        if not text.startswith(head) or not text.endswith(tails[0]) or end < len(head):
            raise _no_mask(i, "lets the turn change the text around it")
        if not (stop := self._stop.match(text, end)):
            raise _no_mask(i, "does not end the turn with a stop token")
        return len(head), stop.end()

    def render(self, given: Any, tools: Any) -> list[Fragment]:
        """The conversation as one fragment, or none if it is empty."""
        if given is None or (isinstance(given, list) and not given):
            return []
        if not isinstance(given, list) or not all(
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str) or message.get("tool_calls"))
            for message in given
        ):
            raise Fault(
                "bad messages", f"they must be a list of {{role, content}} strings, not {given!r:.80}. Mend them"
            )
        # Tables give every message every key.
        messages = [{"content": "", **{k: v for k, v in message.items() if v is not None}} for message in given]
        tools = tools if isinstance(tools, list) and tools else None
        if len(text := self._render(messages, tools)) > MAX_RUN:
            raise Fault("record too large", f"a conversation may have {MAX_RUN:,} characters at most. Split it")
        turns = [self._turn(messages, tools, i, text) for i, m in enumerate(messages) if m["role"] == "assistant"]
        if not turns:
            roles = sorted({message["role"] for message in messages})
            raise Fault("no assistant turn", f"its roles are {roles}, so there is nothing to learn. Add or rename one")
        return [Fragment(clean(text), turns=tuple(turns))]

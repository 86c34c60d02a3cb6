"""Runs a chat template as `transformers` does, and hands it each message in the form that it expects."""

import datetime
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from fastloader.corpus.display import escaped
from fastloader.errors import BadValueError
from fastloader.text.conversations.marking import MARKER, Marked
from fastloader.text.conversations.messages import (
    REASONING_KEYS,
    Conversation,
    Message,
    Object,
    function_of,
    said,
    with_function,
)
from fastloader.text.conversations.sandbox import STEPS, compile_template, steps_for
from fastloader.text.readers.base import Fault

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_READS_FUNCTION = re.compile(r"""\.function\b|[\[(]\s*["']function["']""")
_FIXED_DATE = datetime.datetime(2025, 1, 1)  # fixed, so that the same input always gives the same corpus

# Sample messages, which are rendered to find out what form a template expects.
_QUESTION, _REPLY = said("user", "Sample question"), said("assistant", "Sample reply")
_ARGUMENTS, _PARTS = {"sample_key": "sample value"}, [{"type": "text", "text": "Sample result"}]
_CALL = {"id": "sample123", "type": "function", "function": {"name": "sample_call", "arguments": _ARGUMENTS}}
_TOOL = {"name": "sample_tool", "description": "Sample tool", "parameters": {"type": "object", "properties": {}}}


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


class _Result:
    """A tool's result that a template writes with `tojson`. That puts the `markers` of its content around it."""

    markers: list[str]


class _ObjectResult(_Result, dict[str, Any]):
    pass


class _ListResult(_Result, list[Any]):
    pass


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML characters. Models are trained on unescaped JSON."""
    if isinstance(value, _Result):
        return json.dumps(value, ensure_ascii=ensure_ascii, default=str, **options).join(value.markers or ("", ""))
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _nested(item: Object) -> Object:
    if function_of(item) is not item:
        return item if "type" in item else item | {"type": "function"}
    inner = {key: value for key, value in item.items() if key not in ("id", "type")}
    return {"type": "function", "function": inner} | ({"id": item["id"]} if "id" in item else {})


def _compile(text: str) -> Any:
    import jinja2

    # Few templates have generation tags, and those that do disagree on what they enclose, so they are ignored.
    text = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", text)
    try:
        functions = {"raise_exception": _raise_exception, "strftime_now": _FIXED_DATE.strftime}
        return compile_template(text, {"tojson": _to_json}, functions)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        problem = escaped(f"{error!s:.500}")
        raise BadValueError(f"The chat template is broken ({problem}). Fix it, or pass chat_template=.") from None


class _Dialect(NamedTuple):
    content_parts: bool = False  # content is a list of parts, as in the templates of vision models
    text_arguments: bool = False  # a call's arguments are JSON text
    null_content: bool = False  # a call with no text beside it has the content None
    nested_tools: bool = False  # a tool's schema is under "function"
    results: tuple[type, ...] = ()  # the types of a tool's result that the template itself writes as JSON


class Template:
    """A compiled chat template. `words` holds every word in its text, so it never reads a name that is not there."""

    def __init__(self, text: str, variables: Mapping[str, Any]) -> None:
        self._template = _compile(text)
        self._variables = {"documents": None, **variables}
        self.words = frozenset(re.findall(r"\w+", text))
        self._reasoning_keys = [key for key in REASONING_KEYS if key in self.words]
        self._nests_calls = bool(_READS_FUNCTION.search(text))
        self._dialect = self._find_dialect()

    def _shows(self, dialect: _Dialect, reply: Message, *texts: str, tools: tuple[Object, ...] = ()) -> bool:
        try:
            text = self._render(Conversation([_QUESTION, reply], tools), False, dialect)
        except Fault:
            return False
        return all(wanted in text for wanted in texts) and repr(_ARGUMENTS) not in text

    def _find_dialect(self) -> _Dialect:
        """Finds the form of message that the template can render, preferring the usual form where that works."""
        plain = (_Dialect(content_parts=parts) for parts in (False, True))
        found = next((d for d in plain if self._shows(d, _REPLY, _QUESTION.content, _REPLY.content)), _Dialect())
        if "tool_calls" in self.words:
            call, choices = Message("assistant", "", calls=(_CALL,)), itertools.product((False, True), repeat=2)
            calling = (found._replace(null_content=null, text_arguments=text) for null, text in choices)
            found = next((d for d in calling if self._shows(d, call, "sample_call", "sample value")), found)
        if "tools" in self.words:
            listing = (found._replace(nested_tools=nested) for nested in (False, True))
            found = next((d for d in listing if self._shows(d, _REPLY, "sample_tool", tools=(_TOOL,))), found)
        if "tojson" in self.words:
            results = (type(result) for result in (_ARGUMENTS, _PARTS) if self._writes_json(found, result))
            found = found._replace(results=tuple(results))
        return found

    def _writes_json(self, dialect: _Dialect, result: Any) -> bool:
        content = Marked(Conversation([said("tool", "Sample")])).conversation.messages[0].content
        answer = Message("tool", content, extra={"name": "sample_call", "tool_call_id": _CALL["id"]}, result=result)
        sample = Conversation([_QUESTION, Message("assistant", "", calls=(_CALL,)), answer])
        try:
            return bool(MARKER.search(self._render(sample, False, dialect._replace(results=(type(result),)))))
        except Fault:
            return False

    def _fields(self, message: Message, dialect: _Dialect) -> Object:
        content: Any = [{"type": "text", "text": message.content}] if dialect.content_parts else message.content
        if message.result is not None and isinstance(message.result, dialect.results):
            result: Any = message.result
            content = _ObjectResult(result) if isinstance(result, dict) else _ListResult(result)
            content.markers = [marker[0] for marker in MARKER.finditer(message.content)][:2]
        fields = {"role": message.role, "content": content, **message.extra}
        if message.reasoning is not None:
            fields |= dict.fromkeys(self._reasoning_keys, message.reasoning)
        if message.calls:
            calls = [_nested(call) if self._nests_calls else call for call in message.calls]
            if dialect.text_arguments:
                calls = [with_function(call, arguments=_to_json(function_of(call)["arguments"])) for call in calls]
            fields["tool_calls"] = calls
            if dialect.null_content and not message.content:
                fields["content"] = None
        return fields

    def _render(self, conversation: Conversation, prompt: bool, dialect: _Dialect) -> str:
        try:
            text: str = self._template.render(
                {**self._variables, **conversation.options, STEPS: steps_for(len(conversation.messages))},
                messages=[self._fields(message, dialect) for message in conversation.messages],
                tools=[_nested(tool) if dialect.nested_tools else tool for tool in conversation.tools] or None,
                add_generation_prompt=prompt,
            )
        except Fault:
            raise
        except Exception as error:  # a template can raise any exception
            problem = escaped(f"{error!s:.500}".removesuffix("."))
            detail = f"{type(error).__name__}: {problem}. Fix the record or chat_template="
            raise Fault("refused by the chat template", detail) from None
        return text

    def render(self, conversation: Conversation, *, prompt: bool = False) -> str:
        """Renders a conversation. With `prompt`, the text ends with the generation prompt."""
        return self._render(conversation, prompt, self._dialect)

"""Defines the conversation type that every record becomes, and parses messages, tool calls and tools into it."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastloader.corpus.spelling import WEIGHTS, Speller, bare_name
from fastloader.text.conversations.flags import count_inner_flags, possible_flags, read_flags
from fastloader.text.readers.base import Fault

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_READ_KEYS = ("role", "from", "content", "value", "tool_calls", "function_call")
_MESSAGE_KEYS = Speller((*_READ_KEYS, *REASONING_KEYS, *MEDIA, "tool_responses"))
_PART_KEYS = Speller(("type", "text", "value", "content", "tool_call", *REASONING_KEYS, *MEDIA))
_TEXT_PARTS, _CALL_PARTS = ("text", "inputtext", "outputtext"), ("toolcall", "functioncall", "tooluse")
_CALL_ROLES = ("function_call", "tool_call")  # the content of such a message is a call
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.S)
ROLES = {
    **{role: role for role in ("system", "developer", "user", "tool", "function", "ipython", "environment")},
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("observation", "tool_response"), "tool"),
}
_ROLE_NAMES = {bare_name(name): name for name in ROLES}
_SPEAKERS = {name: role for name, role in ROLES.items() if name not in _CALL_ROLES}

Object = dict[str, Any]


class Message(NamedTuple):
    """A message whose role is "assistant" is a *reply*. Only a reply can be `learned`."""

    role: str
    content: str
    learned: bool = False
    reasoning: str | None = None
    calls: tuple[Object, ...] = ()  # their arguments are parsed objects, not JSON text
    extra: Mapping[str, Any] = {}  # other keys, such as `name`, which go to the template as they are
    holes: tuple[tuple[int, int], ...] = ()  # the ranges of a reply's content whose parts are not learned
    result: Any = None  # a tool's result as the record has it, if that is an object or a list


class Conversation(NamedTuple):
    messages: list[Message]
    tools: tuple[Object, ...] = ()
    options: Mapping[str, Any] = {}  # variables for the template
    continues: bool = False  # the reply continues the prompt's text, so nothing may come between them


def said(role: str, content: str) -> Message:
    return Message(role, content, role == "assistant")


def function_of(item: Object) -> Object:
    """Returns the object that holds a call's or tool's name: `item["function"]` if nested, or else `item`."""
    return item["function"] if isinstance(item.get("function"), dict) else item


def with_function(item: Object, **changes: Any) -> Object:
    function = function_of(item)
    return item | changes if function is item else item | {"function": function | changes}


def _bad(name: str, expected: str, value: Any) -> Fault:
    return Fault("bad messages", f"{name} must be {expected}, not {value!r:.80}. Fix the record")


def _parsed(value: Any, name: str, expected: str) -> Any:
    """Parses JSON text, which is how CSV cells and many data sets hold lists and objects. Blank text is None."""
    if not isinstance(value, str):
        return value.tolist() if isinstance(value, np.ndarray) else value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise _bad(name, f"{expected} or its JSON text", value) from None


def as_list(value: Any, name: str) -> list[Any]:
    if type(value) is not list and not isinstance(value := _parsed(value, name, "a list"), list | tuple | None):
        raise _bad(name, "a list", value)
    return list(value or ())


def as_object(value: Any, name: str) -> Object:
    if not isinstance(value := _parsed(value, name, "an object"), dict | Mapping | None):
        raise _bad(name, "an object", value)
    return dict(value or {})


def refuse_media(fields: Mapping[str, Any]) -> None:
    for name in MEDIA:
        value = fields.get(name)
        if value is not None and not (isinstance(value, str | list) and value in ("", "[]", [])):
            raise Fault("not text", f"{name!r} holds {value!r:.60}, and a corpus holds only text. Remove it")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = _MESSAGE_KEYS.spell(value)
    return bare_name(str(fields.get("role") or fields.get("from"))) in _ROLE_NAMES


class _Part(NamedTuple):
    kind: str  # "text", "reasoning" or "call"
    value: Any
    learned: bool | None = None  # None if it has no flag


def _part(given: Any, name: str, altered: Counter[str]) -> _Part:
    if isinstance(given, str):
        return _Part("text", given)
    if not isinstance(given, Mapping):
        raise _bad(f"a part of {name}", "an object", given)
    part = {key: item for key, item in _PART_KEYS.spell(given).items() if item is not None}
    kind, flags = bare_name(str(part.get("type", "text"))), read_flags(part, "part", altered)
    if kind not in (*_TEXT_PARTS, *_CALL_PARTS, *REASONING_KEYS):
        raise Fault("not text", f"{name} has a part of type {part['type']!r}, and a corpus holds only text. Remove it")
    refuse_media(part)
    learned = all(flags.values()) if flags else None
    value = next((part[key] for key in ("text", "value", "content", "tool_call", *REASONING_KEYS) if key in part), None)
    if kind in _CALL_PARTS:  # the call is the part's value, or the part itself
        own = {"arguments" if key in ("input", "args") else key: v for key, v in part.items() if key not in flags}
        call = as_object(own if value is None else value, f"a tool call of {name}")
        inner = {key: item for key, item in function_of(call).items() if key not in ("id", "type")}
        return _Part("call", {"type": "function", "function": inner, "id": call.get("id", part.get("id"))}, learned)
    if not isinstance(value, str):
        raise _bad(f"a part of {name}", "an object with a string under 'text'", given)
    return _Part("text" if kind in _TEXT_PARTS else "reasoning", value, learned)


def _parts(content: Any, role: str, name: str, altered: Counter[str]) -> list[_Part]:
    try:
        if not isinstance(content, list | tuple | np.ndarray):
            raise _bad(f"the content of {name}", "a string or a list of text parts", content)
        return [_part(part, name, altered) for part in content]
    except Fault as fault:
        if role != "tool" or fault.reason != "bad messages" or not isinstance(content, dict | list):
            raise
        return [_Part("text", json.dumps(content, ensure_ascii=False, default=str))]


def _with_parts(message: Message, parts: list[_Part], name: str) -> Message:
    """Fills in a message's content, reasoning and calls from its parts."""
    texts, holes, end = [], [], 0
    learned = message.learned and (not parts or bool(message.calls) or any(p.learned is not False for p in parts))
    for kind, value, flag in parts:
        if kind == "text":
            texts.append(value)
            holes += [(end, end + len(value))] * (learned and flag is False and bool(value))
            end += len(value)
        elif learned and flag is False:
            raise Fault("bad weight", f"only text can be left out of a reply, not the {kind} of {name}. Flag all of it")
    thoughts = [part.value for part in parts if part.kind == "reasoning"]
    if thoughts and message.reasoning not in (None, "", "".join(thoughts)):
        raise _bad(f"the reasoning of {name}", "one string", [message.reasoning, *thoughts])
    return message._replace(
        content="".join(texts),
        learned=learned,
        reasoning="".join(thoughts) if thoughts else message.reasoning,
        calls=(*message.calls, *(_call(part.value, name) for part in parts if part.kind == "call")),
        holes=tuple(holes),
    )


def _call(value: Any, name: str) -> Object:
    call = as_object(value, name := f"a tool call of {name}")
    call = {key: item for key, item in call.items() if item is not None}
    if not isinstance(called := function_of(call).get("name"), str) or not called:
        raise _bad(name, "an object with a name", call)
    if "arguments" not in function_of(call) and (others := function_of(call).keys() - {"name", "id", "type"}):
        raise _bad(name, f"an object with 'arguments' in place of {sorted(others)}", call)
    return with_function(call, arguments=as_object(function_of(call).get("arguments"), f"the arguments of {name}"))


def _reasoning(fields: Object, name: str) -> str | None:
    found = [fields[key] for key in REASONING_KEYS if key in fields]
    if not all(isinstance(text, str) for text in found) or len(set(filter(None, found))) > 1:
        raise _bad(f"the reasoning of {name}", "one string", found)
    return max(found, default=None)


def _calls_in(content: Any, name: str) -> tuple[str, list[Object]]:
    """Reads the content of a message that is a call. Returns the `<think>` block before it, if any, and the calls."""
    thought = match[0] if isinstance(content, str) and (match := _THOUGHT.match(content)) else ""
    if isinstance(content, str):
        content = content[len(thought) :].strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
    listed = _parsed(content, f"the call in {name}", "an object")
    return thought.strip(), [
        {"type": "function", "function": c} for c in (listed if isinstance(listed, list) else [listed])
    ]


def _message(value: Any, name: str, altered: Counter[str]) -> tuple[Message, str]:
    """Returns the message, and the role that the record gives it."""
    fields = {key: item for key, item in _MESSAGE_KEYS.spell(as_object(value, name)).items() if item is not None}
    if not isinstance(given_role := fields.get("role", fields.get("from")), str):
        raise _bad(name, "an object with a string role and content", value)
    given_role = _ROLE_NAMES.get(bare_name(given_role), given_role)
    role, content = ROLES.get(given_role, given_role), fields.get("content", fields.get("value"))
    calls = as_list(fields.get("tool_calls"), f"the tool_calls of {name}")
    if given_role in _CALL_ROLES:
        content, listed = _calls_in(content, name)
        calls += listed
    if fields.get("function_call"):
        calls.append({"type": "function", "function": _parsed(fields["function_call"], name, "an object")})
    refuse_media(fields)
    if fields.get("tool_responses"):  # they would be taken for part of the reply
        raise Fault("bad messages", f"{name} holds 'tool_responses'. Give each as a message with the role 'tool'")
    reasoning = _reasoning(fields, name)
    if content is None and (calls or reasoning or fields.get("function_calls")):
        content = ""
    extra = {key: item for key, item in fields.items() if key not in _READ_KEYS}
    flags = read_flags(extra, "message", altered) if possible_flags(tuple(extra)) else {}
    message = Message(
        role,
        content if isinstance(content, str) else "",
        role == "assistant" and all(flags.values()),
        reasoning,
        tuple(_call(call, name) for call in calls),
        {key: item for key, item in extra.items() if key not in WEIGHTS} if flags else extra,
        result=content if role == "tool" and isinstance(content, dict | list) else None,
    )
    count_inner_flags(extra, "message", altered)
    for call in message.calls:
        count_inner_flags({"tool_calls": {**call, **function_of(call)}}, "message", altered)
    parts = [] if isinstance(content, str) else _parts(content, role, name, altered)
    if not message.learned and ((flags and all(flags.values())) or any(part.learned for part in parts)):
        altered["messages with a true flag that are not learned, as they are no reply or have a false flag too"] += 1
    return _with_parts(message, parts, name) if parts else message, given_role


def read_messages(value: Any, field: str, altered: Counter[str]) -> list[Message]:
    messages = []
    for i, item in enumerate(as_list(value, repr(field))):
        # Nearly all messages are a known role and a string, and need none of the checks.
        if type(item) is dict and len(item) == 2:
            role, content = item.get("role") or item.get("from"), item.get("content") or item.get("value")
            if type(content) is str and type(role) is str and role in _SPEAKERS:
                messages.append(said(_SPEAKERS[role], content))
                continue
        message, given_role = _message(item, f"message {i} of {field!r}", altered)
        # ms-swift gives each call of a reply as a message of its own, after the reply's text.
        last = messages[-1] if given_role == "tool_call" and messages else None
        if last and (last.role, "", last.learned, None) == message[:4]:
            messages[-1] = last._replace(calls=last.calls + message.calls)
        else:
            messages.append(message)
    return messages


def read_tools(value: Any) -> tuple[Object, ...]:
    return tuple(as_object(tool, "a tool") for tool in as_list(value, "'tools'"))

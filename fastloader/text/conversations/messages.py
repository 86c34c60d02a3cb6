"""Defines the conversation type that every record becomes, and parses messages, tool calls and tools into it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastloader.text.readers.base import Fault

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_WEIGHTS = ("weight", "loss_weight")
_FLAGS = {"train": True, "training": True, "loss": True, "masked": False}  # each key's value for "learn this"
_READ_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", *_WEIGHTS}
ROLES = {
    **{role: role for role in ("system", "developer", "user", "tool", "function", "ipython", "environment")},
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "function_call"), "assistant"),
    **dict.fromkeys(("human", "prompter"), "user"),
    "observation": "tool",
}

Object = dict[str, Any]


class Message(NamedTuple):
    """A message whose role is "assistant" is a *reply*. Only a reply can be `learned`."""

    role: str
    content: str
    learned: bool = False
    reasoning: str | None = None
    calls: tuple[Object, ...] = ()  # their arguments are parsed objects, not JSON text
    extra: Mapping[str, Any] = {}  # other keys, such as `name`, which go to the template as they are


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
    if not isinstance(value := _parsed(value, name, "a list"), list | tuple | None):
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


def _text_of_part(part: Any, name: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise _bad(f"a part of {name}", "an object", part)
    if (kind := part.get("type")) not in ("text", None):
        raise Fault("not text", f"{name} has a part of type {kind!r}, and a corpus holds only text. Remove it")
    refuse_media(part)
    if not isinstance(text := part.get("value") if part.get("text") is None else part["text"], str):
        raise _bad(f"a part of {name}", "an object with a string under 'text'", part)
    return text


def _content(value: Any, role: str, name: str) -> str:
    if isinstance(value, str):
        return value
    if role == "tool" and isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, list | tuple | np.ndarray):
        raise _bad(f"the content of {name}", "a string or a list of text parts", value)
    return "".join(_text_of_part(part, name) for part in value)


def _call(value: Any, name: str) -> Object:
    call = as_object(value, name := f"a tool call of {name}")
    call = {key: item for key, item in call.items() if item is not None}
    if not isinstance(called := function_of(call).get("name"), str) or not called:
        raise _bad(name, "an object with a name", call)
    if "arguments" not in function_of(call) and (others := function_of(call).keys() - {"name", "id", "type"}):
        raise _bad(name, f"an object with 'arguments' in place of {sorted(others)}", call)
    return with_function(call, arguments=as_object(function_of(call).get("arguments"), f"the arguments of {name}"))


def _is_learned(fields: Object, name: str) -> bool:
    weights = [fields[key] for key in _WEIGHTS if key in fields]
    for weight in weights:
        if not isinstance(weight, int | float | np.number) or weight not in (0, 1):
            raise Fault("bad weight", f"{name} has the weight {weight!r}, but a mask can only hold 0 or 1. Use those")
    return all(weights) and all(
        fields[key] == value for key, value in _FLAGS.items() if isinstance(fields.get(key), bool)
    )


def _reasoning(fields: Object, name: str) -> str | None:
    found = [fields[key] for key in REASONING_KEYS if key in fields]
    if not all(isinstance(text, str) for text in found) or len(set(filter(None, found))) > 1:
        raise _bad(f"the reasoning of {name}", "one string", found)
    return max(found, default=None)


def _message(value: Any, name: str) -> Message:
    fields = {key: item for key, item in as_object(value, name).items() if item is not None}
    if not isinstance(given_role := fields.get("role", fields.get("from")), str):
        raise _bad(name, "an object with a string role and content", value)
    role, content = ROLES.get(given_role.lower(), given_role), fields.get("content", fields.get("value"))
    calls = as_list(fields.get("tool_calls"), f"the tool_calls of {name}")
    if given_role.lower() == "function_call":
        listed, content = _parsed(content, f"the call in {name}", "an object"), ""
        calls += [{"type": "function", "function": c} for c in (listed if isinstance(listed, list) else [listed])]
    if fields.get("function_call"):
        calls.append({"type": "function", "function": _parsed(fields["function_call"], name, "an object")})
    refuse_media(fields)
    if fields.get("tool_responses"):  # they would be taken for part of the reply
        raise Fault("bad messages", f"{name} holds 'tool_responses'. Give each as a message with the role 'tool'")
    reasoning = _reasoning(fields, name)
    if content is None and (calls or reasoning or fields.get("function_calls")):
        content = ""
    return Message(
        role,
        _content(content, role, name),
        _is_learned(fields, name) and role == "assistant",
        reasoning,
        tuple(_call(call, name) for call in calls),
        {key: item for key, item in fields.items() if key not in _READ_KEYS},
    )


def read_messages(value: Any, field: str) -> list[Message]:
    messages = []
    for item in as_list(value, repr(field)):
        # Nearly all messages are a known role and a string, and need none of the checks.
        if type(item) is dict and len(item) == 2:
            role, content = item.get("role") or item.get("from"), item.get("content") or item.get("value")
            if type(content) is str and type(role) is str and role in ROLES and role != "function_call":
                messages.append(said(ROLES[role], content))
                continue
        messages.append(_message(item, f"message {len(messages)} of {field!r}"))
    return messages


def read_tools(value: Any) -> tuple[Object, ...]:
    return tuple(as_object(tool, "a tool") for tool in as_list(value, "'tools'"))

"""Recognises the shape of a record from its fields, and turns it into a conversation or a pair of them."""

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fastloader.corpus.spelling import Names, Speller, is_blank
from fastloader.corpus.tokenized import IDS
from fastloader.text.conversations.flags import check_record, possible_flags
from fastloader.text.conversations.messages import (
    MEDIA,
    ROLES,
    Conversation,
    Message,
    as_list,
    as_object,
    is_message,
    read_messages,
    read_tools,
    refuse_media,
    said,
)
from fastloader.text.fields import as_string
from fastloader.text.findings import LEFT_OFF
from fastloader.text.readers.base import Fault

_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS, _CONTEXTS = ("prompt", "question", "instruction", "query"), ("input", "context")
_ANSWERS = ("completion", "answer", "response", "output")
_SIDES, _LISTED_SIDES = ("chosen", "rejected"), ("chosen_messages", "rejected_messages")
SIDES = (*_SIDES, *_LISTED_SIDES)
MAIN_FIELDS = (*_LISTS, *_QUESTIONS, "input", *_ANSWERS, *SIDES)
TEXT = "text"  # with `prompts`, a prompt that is in none of those
_SYSTEMS, _TOOLS = ("system", "system_prompt"), ("tools", "functions")
OTHER_FIELDS = ("context", *_SYSTEMS, "history", *_TOOLS, "chat_template_kwargs", *MEDIA)
_SPELLER = Speller((*_LISTS, *OTHER_FIELDS))

_JSON_MESSAGES = re.compile(r'\s*(\[\s*)?\{\s*"')
_PYTHON_MESSAGES = re.compile(r"\s*(\[\s*)?\{'(role|content|from|value)': ")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # in the transcripts of Anthropic's preference data
# A letter or digit, except of the scripts that put no spaces between words, such as Thai and Chinese.
_IN_A_WORD = re.compile(r"[^\W\u0e00-\u109f\u1780-\u17ff\u2e80-\ua4cf\uf900-\ufaff\U00020000-\U0003ffff]")
_GUESSED = "pairs whose prompt is blank, so that the common start of their sides was taken for it"
_LEFT_OUT = "pairs whose prompt is left out, since their sides begin with other messages. Add it to those"


def _given(messages: list[Message]) -> list[Message]:
    """Returns the messages as prompt, with none of them learned."""
    return [message._replace(learned=False, holes=()) for message in messages]


def _replies(answer: str | list[Message]) -> list[Message]:
    return [said("assistant", answer)] if isinstance(answer, str) else answer


def _common_start(chosen: str, rejected: str) -> str:
    """Infers a prompt from the common prefix of two sides.

    Two replies often begin alike, so the prompt stops at the last speaker's label, or else at the last whole word.
    """
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    if _SPEAKER.match(common) and (labels := list(_SPEAKER.finditer(common)))[-1][1] == "Assistant":
        return common[: labels[-1].end()].rstrip()
    if all(side[len(common) : len(common) + 1].isspace() for side in (chosen, rejected)):
        return common.rstrip()
    if (end := max(common.rfind(" "), common.rfind("\n"))) <= 0:  # as in "2+2=4"
        end = len(common)
        while end and any(
            _IN_A_WORD.match(side, end - 1) and _IN_A_WORD.match(side, end) for side in (chosen, rejected)
        ):
            end -= 1
    return common[:end].rstrip()


def _transcript(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text)
    return [said(ROLES[speaker.lower()], words) for speaker, words in zip(parts[::2], parts[1::2], strict=True)]


def _refuse_printed_messages(value: object, name: str) -> None:
    if isinstance(value, str) and _PYTHON_MESSAGES.match(value):
        detail = f"{name!r} holds messages as Python prints them, {value!r:.40}. Write them as JSON, or use Parquet"
        raise Fault("bad messages", detail)


def _is_transcript(prompt: str) -> bool:
    """Whether `prompt` is a "Human: ... Assistant:" transcript that ends where a reply is due."""
    return bool(_SPEAKER.match(prompt)) and prompt.rstrip().endswith("\n\nAssistant:")


class Record:
    """Reads one record as a conversation or a preference pair. `named` holds the names in `text_field`.

    `unread` has the fields that have not been used so far. If a pair's prompt had to be inferred,
    `guessed_prompt_beside` names the unread fields of prose, since one of them may be the real prompt.
    """

    guessed_prompt_beside: Sequence[str] = ()

    def __init__(
        self,
        record: Mapping[str, Any],
        named: tuple[str, ...],
        altered: Counter[str],
        *,
        has_template: bool,
        prompts: bool,
    ) -> None:
        self._fields, self._named, self._altered, self._has_template = record, named, altered, has_template
        self.unread = {name: value for name, value in record.items() if value is not None}
        needed = named[:-1] if prompts and len(named) > 1 else named  # a prompt needs no reply
        if not all(name in record for name in needed):
            raise self._unknown(f"expected {list(named)}. Correct text_field= (--text-field)")
        if not self.unread.keys().isdisjoint(MEDIA):
            refuse_media(self.unread)

    def _unknown(self, remedy: str) -> Fault:
        return Fault("unknown schema", f"found the columns {list(self._fields)}, but {remedy}")

    def _first(self, names: tuple[str, ...]) -> str | None:
        """Returns the first of `names` whose field is not empty. Many are, since a table's rows have every column."""
        for name in names:
            if name in self.unread and not (isinstance(value := self.unread[name], str | list) and not value):
                return name
        return None

    def _string(self, name: str | None) -> str:
        return as_string(self.unread.pop(name, None) if name else None, repr(name))

    def _unwrapped(self, value: Any) -> Any:
        """Returns the messages of an object such as `{"messages": [...]}`. Its other fields become the record's."""
        if not isinstance(value, Mapping) or is_message(value):
            return value
        fields = _SPELLER.spell(value)
        name = next((name for name in _LISTS if isinstance(fields.get(name), list)), None)
        if name is None or not (fields[name] and is_message(fields[name][0])):
            return value
        if possible_flags(tuple(fields)):
            check_record(fields, None, self._altered, is_pair=True)
        refuse_media(fields)
        for key, item in fields.items():
            if key != name and not is_blank(item) and self.unread.setdefault(key, item) != item and key in OTHER_FIELDS:
                raise Fault("bad messages", f"the record has two values for {key!r}. Give both sides the same")
        return fields[name]

    def _text_or_messages(self, name: str) -> str | list[Message]:
        value = self._unwrapped(self.unread.pop(name, ""))
        if isinstance(value, str) and _JSON_MESSAGES.match(value):
            with contextlib.suppress(ValueError, RecursionError):
                parsed = json.loads(value)
                if (listed := self._unwrapped(parsed)) is not parsed or all(
                    map(is_message, parsed if isinstance(parsed, list) else [parsed])
                ):
                    value = listed
        _refuse_printed_messages(value, name)
        if isinstance(value, str | int | float):
            return as_string(value, repr(name))
        return read_messages([value] if isinstance(value, Mapping) else value, name, self._altered)

    def _history(self) -> list[Message]:
        messages = []
        for pair in as_list(self.unread.pop("history", None), "'history'"):
            if not (isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(s, str) for s in pair)):
                raise Fault("bad messages", f"'history' holds {pair!r:.80}. Give [question, answer] lists")
            messages += [said("user", pair[0]), said("assistant", pair[1])]
        return messages

    def _prompt(self, named: tuple[str, ...]) -> tuple[list[Message], bool]:
        """Returns the messages before the answer, and whether the record held them as messages rather than text."""
        names = named or tuple(filter(None, (self._first(_QUESTIONS), *(self._first((c,)) for c in _CONTEXTS))))
        first = self._text_or_messages(names[0]) if names else ""
        if isinstance(first, str) and self._has_template and len(names) == 1 and _is_transcript(first):
            first = _transcript(first)[:-1]
        if isinstance(first, list):
            return _given(self._history() + first), True
        parts = [part for part in (first, *map(self._string, names[1:])) if part.strip()]
        question = "\n\n".join(part.strip() for part in parts) if len(parts) > 1 else first or "".join(parts)
        return self._history() + [said("user", question)] * bool(question), False

    def _complete(self, *sides: list[Message], continues: bool = False) -> list[Conversation]:
        """Makes a conversation of each side, adding the record's system prompt, tools and template options."""
        unread = self.unread
        if unread.keys().isdisjoint(OTHER_FIELDS):  # as in most records
            return [Conversation(side, (), {}, continues) for side in sides]
        if (system := self._string(self._first(_SYSTEMS))).strip() and sides[0][0][:2] != ("system", system):
            sides = tuple([said("system", system), *side] for side in sides)
        tools = read_tools(unread.pop(name)) if (name := self._first(_TOOLS)) else ()
        if name == "functions":  # OpenAI's older form of "tools"
            tools = tuple(tool if "function" in tool else {"type": "function", "function": tool} for tool in tools)
        options = as_object(unread.pop("chat_template_kwargs", None), "'chat_template_kwargs'")
        return [Conversation(side, tools, options, continues) for side in sides]

    def conversation(self, *, verbatim: bool) -> list[Conversation]:
        """Returns one conversation, or none for a blank record. With `verbatim`, a completion continues its prompt."""
        named, fields = self._named, self._fields
        if name := named[0] if len(named) == 1 else None if named else self._first(_LISTS):
            messages = read_messages(self.unread.pop(name, None), name, self._altered)
            if not named and messages and messages[-1].role == "user" and (last := self._first(_ANSWERS)):
                messages += _replies(self._text_or_messages(last))
            return self._complete(messages) if messages else []
        answer = named[-1] if named else self._first(_ANSWERS)
        if answer is None and self._first(SIDES):
            raise self._unknown("those are a preference pair. Pass preferences=True (--preferences)")
        if answer is None and IDS in Names(fields):
            raise self._unknown(f"those are tokens. To store {IDS} as they are, remove chat=True or mask_prompt=True")
        if answer is None and not self._first(MAIN_FIELDS) and any(name in fields for name in MAIN_FIELDS):
            return []
        if (answer := answer or next((name for name in _ANSWERS if name in fields), None)) is None:
            raise self._unknown(
                f"expected one of {list(_LISTS)}, or a prompt and one of {list(_ANSWERS)}. Name the column of messages "
                "with text_field= (--text-field), or those of the prompt and the answer (--join-fields)"
            )
        prompt, is_list = self._prompt(named[:-1])
        is_text = not is_list and isinstance(fields.get(answer), str | None)
        reply = self._string(answer) if is_text else self._text_or_messages(answer)
        _refuse_printed_messages(reply, answer)
        if not (reply.strip() if isinstance(reply, str) else reply):
            raise Fault("no assistant turn", f"{answer!r} is empty, so there is nothing to train on. Fill it in")
        if not prompt and isinstance(reply, str):
            raise self._unknown(
                f"no text in any of {list(_QUESTIONS)}. Fill in the prompt, or name the prompt and the answer with "
                "text_field="
            )
        replies = _replies(reply)
        if isinstance(reply, list) and prompt and _given(replies[: len(prompt)]) == _given(prompt):
            replies = replies[len(prompt) :]  # the answer's messages repeat the prompt
        return self._complete(prompt + replies, continues=verbatim and bool(named or "prompt" in fields))

    def prompt(self, *, verbatim: bool) -> list[Conversation]:
        """Returns the conversation before the record's final reply, if it has one, or none for a blank record."""
        named, fields, answer = self._named, self._fields, None
        continues = verbatim and bool(named or "prompt" in fields or TEXT in fields)
        if not named and self._first(SIDES):
            chosen, rejected = self.pair(verbatim=verbatim)
            n = next(i for i, (a, b) in enumerate(zip(chosen.messages, rejected.messages, strict=False)) if a != b)
            self._altered[LEFT_OFF] += 1
            return [chosen._replace(messages=_given(chosen.messages[:n]))]
        if name := named[-1] if len(named) > 1 else None if named else self._first(_ANSWERS):
            answer = self.unread.pop(name, None)
        if not named and (name := self._first(_LISTS)):
            messages = read_messages(self.unread.pop(name), name, self._altered)
        else:
            messages = self._prompt(named[:-1] or named)[0] or ([] if named else self._prompt((TEXT,))[0])
        n = len(messages)
        while n and messages[n - 1].role == "assistant" and is_blank(answer):
            n -= 1
        if n < len(messages) or not is_blank(answer):
            self._altered[LEFT_OFF] += 1
        if any(message.content.strip() for message in messages[:n]):
            return self._complete(_given(messages[:n]), continues=continues)
        if IDS in Names(fields):
            raise self._unknown(f"those are tokens. To store {IDS} as they are, remove prompts=True")
        has_column = named or any(name in fields for name in (*_LISTS, *_QUESTIONS, TEXT))
        if self._altered[LEFT_OFF] and has_column:
            raise Fault("no prompt", "the record has a reply, but nothing before it. Fill in the prompt")
        if self._altered[LEFT_OFF] or not (has_column or any(name in fields for name in MAIN_FIELDS)):
            raise self._unknown(
                f"no prompt in any of {[*_LISTS, *_QUESTIONS, TEXT]}. Fill it in, or name its column with text_field= "
                "(--text-field)"
            )
        return []

    def pair(self, *, verbatim: bool) -> list[Conversation]:
        """Returns the chosen and the rejected conversation. Messages before their first difference are not learned."""
        names = _SIDES if self._first(_SIDES) or _LISTED_SIDES[0] not in self._fields else _LISTED_SIDES
        if not all(name in self._fields for name in names):
            raise self._unknown(f"preferences=True needs {list(_SIDES)}. Rename the columns, or remove that option")
        if all(map(is_blank, self.unread.values())):
            return []
        values = [self._text_or_messages(name) for name in names]
        for name, value in zip(names, values, strict=True):
            if not (value.strip() if isinstance(value, str) else value):
                raise Fault("no assistant turn", f"{name!r} is empty, so there is nothing to compare. Fill it in")
        if values[0] == values[1]:
            raise Fault("equal sides", f"'chosen' and 'rejected' are both {values[0]!r:.60}. Remove the record")
        prompt, continues = self._prompt(self._named)[0], verbatim and bool(self._named or "prompt" in self._fields)
        if (listed := self._first(_LISTS)) and not prompt:
            prompt = read_messages(self.unread.pop(listed), listed, self._altered)
        elif listed:  # it usually repeats the chosen side, but that shows only once it is parsed
            self.unread[listed] = as_list(self.unread[listed], repr(listed))
        if not prompt and isinstance(values[0], str) and isinstance(values[1], str):
            texts = values[0], values[1]
            if self._has_template and all(map(_SPEAKER.match, texts)):
                values = [_transcript(text) for text in texts]
            elif start := _common_start(*texts):
                self.guessed_prompt_beside = [
                    name
                    for name, value in self.unread.items()
                    if isinstance(value, str) and len(value.split()) > 1 and name not in _SYSTEMS
                ]
                if any(name in self._fields for name in self._named or _QUESTIONS):
                    self._altered[_GUESSED] += 1
                prompt, values, continues = [said("user", start)], [text[len(start) :] for text in texts], True
        sides = [_replies(value) for value in values]
        prompt = self._not_repeated(_given(prompt), _given(sides[0]))
        chosen, rejected = (prompt + side for side in sides)
        n = next((i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
        if n is None or n == 0 or not chosen[n].role == rejected[n].role == "assistant":
            raise Fault(
                "no common prompt",
                "'chosen' and 'rejected' must follow one prompt, and first differ in a reply. Add a 'prompt', or start "
                "both with it",
            )
        return self._complete(*(_given(side[:n]) + side[n:] for side in (chosen, rejected)), continues=continues)

    def _not_repeated(self, prompt: list[Message], chosen: list[Message]) -> list[Message]:
        """Returns the messages to put before each side. Many data sets repeat the prompt at the start of both."""
        if prompt[-len(chosen) :] == chosen:  # `messages` is the chosen conversation
            return prompt[: -len(chosen)]
        if chosen[: len(prompt)] == prompt:
            return []
        if prompt[-1].role == "user" and chosen[0].role != "assistant":
            kept = [message for message in prompt if message.role == "system" != chosen[0].role]
            shown = "\n\n".join(message.content for message in kept + chosen)
            if any(message.content.strip() not in shown for message in prompt):
                self._altered[_LEFT_OUT] += 1
            return kept
        return prompt

"""Puts a marker on each side of every passage in a conversation, so that one rendering shows where each ends up."""

import re
from typing import NamedTuple

from fastloader.text.conversations.messages import Conversation, Message, Object, function_of, with_function

CONTENT, REASONING, THOUGHT, CALL, TOOL = "content", "reasoning", "<think> block", "tool call", "tool"

MARKER = re.compile("\U0010fffd([0-9]+)\U0010fffc")  # private-use characters, which no filter changes
_TAGS = re.compile(r"(?:\s|<[^<>]{0,40}>|/\w+)*")
_TAGS_REVERSED = re.compile(r"(?:\s|>[^<>]{0,40}<|\w{1,40}/)*")


class Passage(NamedTuple):
    """One string of a conversation, such as a message's content. Passage `k` lies between markers `2k` and `2k + 1`."""

    message: int  # -1 for a tool
    kind: str
    text: str
    start: int  # the position of its first marker in `text`


class Rendering(NamedTuple):
    """Rendered text with the markers removed. `markers` has each one's `(position, number)`, in text order."""

    text: str
    markers: list[tuple[int, int]]

    @staticmethod
    def of(marked: str) -> "Rendering":
        split, markers, position = MARKER.split(marked), [], 0
        for before, number in zip(split[::2], split[1::2], strict=False):
            markers.append((position := position + len(before), int(number)))
        return Rendering("".join(split[::2]), markers)

    def shown(self) -> set[int]:
        """Returns the indices of the passages whose two markers both appear."""
        numbers = {number for _, number in self.markers}
        return {number // 2 for number in numbers if number ^ 1 in numbers}


class Marked:
    """A copy of a conversation with markers added, and the list of its passages.

    Markers go inside a passage's outer white space, so that a template can still trim it. With `inside_tags` they also
    go inside its outer tags and commands, for templates that look for `<tool_response>` or `/nothink` at either end.
    """

    def __init__(self, conversation: Conversation, *, inside_tags: bool = False) -> None:
        self.passages: list[Passage] = []
        self._inside_tags = inside_tags
        self.conversation = conversation._replace(
            messages=[self._message(i, message) for i, message in enumerate(conversation.messages)],
            tools=tuple(map(self._tool, conversation.tools)),
        )

    def _add(self, message: int, kind: str, text: str, start: int, end: int) -> str:
        if start > end or not text.strip():
            return text
        number = 2 * len(self.passages)
        self.passages.append(Passage(message, kind, text, start))
        return (
            f"{text[:start]}\U0010fffd{number}\U0010fffc{text[start:end]}\U0010fffd{number + 1}\U0010fffc{text[end:]}"
        )

    def _around(self, message: int, kind: str, text: str) -> str:
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        if self._inside_tags and (first := _TAGS.match(text)) and (last := _TAGS_REVERSED.match(text[::-1])):
            start, end = (first.end(), len(text) - last.end()) if first.end() + last.end() < len(text) else (1, 1)
        return self._add(message, kind, text, start, end)

    def _after_name(self, message: int, kind: str, item: Object, key: str = "name") -> Object:
        if not isinstance(text := function_of(item).get(key), str):
            return item
        return with_function(item, **{key: self._add(message, kind, text, len(text.rstrip()), len(text.rstrip()))})

    def _tool(self, tool: Object) -> Object:
        """Marks the description if there is one, since a template may look a tool up by its name."""
        return self._after_name(-1, TOOL, tool, "description" if function_of(tool).get("description") else "name")

    def _message(self, i: int, message: Message) -> Message:
        reasoning = message.reasoning and self._around(i, REASONING, message.reasoning)
        head, content = "", message.content
        if message.role == "assistant" and "</think>" in content:  # many templates take such a reply apart
            thought, _, content = content.partition("</think>")
            opening = thought[: thought.index("<think>") + 7] if thought.lstrip().startswith("<think>") else ""
            head = f"{opening}{self._around(i, THOUGHT, thought[len(opening) :])}</think>"
        return message._replace(
            content=head + self._around(i, CONTENT, content),
            reasoning=reasoning,
            calls=tuple(self._after_name(i, CALL, call) for call in message.calls),
        )

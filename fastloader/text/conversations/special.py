"""Finds the text of special tokens inside a conversation, where it can forge a turn, and escapes it if asked to."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from fastloader.text.conversations.messages import ROLES, Conversation, Message
from fastloader.text.conversations.turns import any_of
from fastloader.tokenizers.huggingface import ESCAPE

_FORGED = (
    "messages or tools that hold the text of a special token, which became that token. To keep it text, pass "
    "escape_special_tokens=True (--escape-special-tokens)"
)
_REASONING_TAGS = ("<think>", "</think>")  # replies hold these by design


class SpecialText:
    def __init__(self, tokens: Iterable[str], escapes: bool) -> None:
        tokens = [token for token in tokens if len(token) > 1 and token.strip() and token not in _REASONING_TAGS]
        self._token, self._escapes = re.compile(any_of(tokens)), escapes
        self._first_character = re.compile(f"(?={self._token.pattern}).", re.S)
        self._openers = {token[0] for token in tokens}

    def _is_in(self, text: str) -> bool:
        return bool(self._token.search(text))

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._first_character.sub(rf"\g<0>{ESCAPE}", value) if self._is_in(value) else value
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._escaped, value))
        return value

    def _message(self, message: Message) -> Message:
        starts = [match.start() for match in self._first_character.finditer(message.content)] if message.holes else []
        holes = tuple((a + sum(at < a for at in starts), b + sum(at < b for at in starts)) for a, b in message.holes)
        return Message(*self._escaped(message))._replace(holes=holes)

    def checked(self, conversation: Conversation, altered: Counter[str]) -> Conversation:
        """Returns a copy with the text of special tokens escaped, or else counts it and returns the conversation."""
        n_found = sum(self._is_in(repr(tool)) for tool in conversation.tools) if conversation.tools else 0
        for role, content, _, reasoning, calls, extra, _, result in conversation.messages:
            if reasoning or calls or extra or result or role not in ROLES:
                content = f"{role}{content}{reasoning}{calls}{extra}{result}"
            for opener in self._openers:  # far quicker than the search, and usually enough
                if opener in content:
                    n_found += self._is_in(content)
                    break
        if n_found and self._escapes:
            messages = list(map(self._message, conversation.messages))
            return conversation._replace(messages=messages, tools=self._escaped(conversation.tools))
        if n_found:
            altered[_FORGED] += n_found
        return conversation

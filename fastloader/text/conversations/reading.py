"""Turns a fine-tuning record into the texts of its documents, with the ranges to learn."""

import functools
import re
from collections import Counter
from typing import Any, NamedTuple, cast

from fastloader.corpus.spelling import FLAGS, Names, Speller, may_say_what_to_learn
from fastloader.text.conversations.chat import Chat
from fastloader.text.conversations.flags import check_record, count_inner_flags, possible_flags
from fastloader.text.conversations.messages import ROLES, Conversation
from fastloader.text.conversations.options import Tuning
from fastloader.text.conversations.shapes import MAIN_FIELDS, OTHER_FIELDS, SIDES, TEXT, Record
from fastloader.text.fields import MISSING, RECORD, look_up, with_outer
from fastloader.text.fragments import MAX_UNBROKEN, SURROGATES, Fragment, replace_surrogates
from fastloader.text.readers.base import Fault, TableRow, Wanted
from fastloader.tokenizers import Tokenizer
from fastloader.tokenizers.huggingface import HuggingFace

_chat = functools.lru_cache(maxsize=4)(Chat)  # every task makes a reader, and compiling a template is slow


class Rendered(NamedTuple):
    fragments: list[Fragment]  # one for each document: none if the record is blank, and two for a preference pair
    prompt: str | None  # the common prompt, for a preference pair
    unread: dict[str, Any]
    altered: Counter[str]
    conversations: list[Conversation]

    def n_read(self) -> int:
        """About how many characters came from the record, and not from a template."""
        messages = [message for conversation in self.conversations for message in conversation.messages]
        if self.conversations[0].tools or any(message.calls for message in messages):
            return sum(len(fragment.text) for fragment in self.fragments)
        return sum(len(message.content) + len(message.reasoning or "") for message in messages)


_LISTED_PARTS = re.compile(r"""\s*\[\s*\{\s*["'](type["']:\s*["']text["']|text["']:.*["']type["']:)""")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _texts(conversation: Conversation) -> list[str]:
    messages = conversation.messages
    if conversation.tools or conversation.options or any(m.calls or m.reasoning for m in messages):
        raise Fault("needs a chat template", "only a template can show tools, reasoning or options. Use chat=True")
    texts = [message.content if conversation.continues else message.content.strip() for message in messages]
    if sum(len(text) + 2 for text in texts) - 2 > MAX_UNBROKEN:
        raise Fault("record too large", f"the limit is {MAX_UNBROKEN:,} characters. Shorten the record")
    return texts


def _without_template(conversation: Conversation, altered: Counter[str]) -> Fragment:
    """Joins the messages with blank lines, like the fields of plain text. Only the last message is learned."""
    (*before, answer), parts = conversation.messages, _texts(conversation)
    if not answer.learned or not answer.content.strip():
        detail = f"mask_prompt=True learns the last message, which is {answer.role}: {answer.content!r:.40}"
        raise Fault("no assistant turn", f"{detail}. End with a reply to learn, or use chat=True")
    if n_replies := sum(message.learned for message in before):
        altered["earlier replies that became part of the prompt"] += n_replies
    prompt = "\n\n".join(filter(None, parts[:-1]))
    prompt += "\n\n" * bool(prompt and not conversation.continues)
    text = prompt + parts[-1]
    origin = len(prompt) - answer.content.index(parts[-1])  # where the answer's content would start, unstripped
    holes = tuple((max(origin + start, len(prompt)), origin + end) for start, end in answer.holes)
    return Fragment(text, turns=((len(prompt), len(text)),), holes=holes)


class ConversationReader:
    """Renders fine-tuning records. `named` holds the names in `text_field`, and `hints` collects warnings by kind."""

    def __init__(
        self, tuning: Tuning, tokenizer: Tokenizer, named: tuple[str, ...], keep: tuple[str, ...], strip: bool
    ) -> None:
        self._tuning, self._named, self._strip = tuning, named, strip
        self._chat = _chat(cast(HuggingFace, tokenizer), tuning) if tuning.chat else None
        self._nested = [name for name in named if "." in name]
        self._outer = list(dict.fromkeys(name[:at] for name in named for at, c in enumerate(name) if c == "."))
        main = (*with_outer(named), *(SIDES if tuning.preferences else ())) if named else MAIN_FIELDS
        main += (TEXT,) * (tuning.prompts and not named)
        read = Names((*main, *OTHER_FIELDS))
        self.wanted = Wanted(
            main, (*OTHER_FIELDS, *keep, *FLAGS), True, as_json=read, may_be_flag=may_say_what_to_learn
        )
        self._speller, self._data = Speller((*read, *keep)), (*keep, *named)
        self.hints: dict[str, str] = {}
        if self._chat and (unread := self._chat.unread_options):
            self.hints["options"] = f"The chat template does not read {unread}. Check the names in template_options."
        for name in self._chat.unnamed_tokens if self._chat else ():
            self.hints[name] = (
                f"The chat template reads {name}, which the tokenizer does not name, so it is left empty. If the model "
                f"expects that token, name it with {name}= (--{name.replace('_', '-')})."
            )

    def _render_prompt(self, conversation: Conversation, altered: Counter[str]) -> Fragment:
        if self._chat:
            return self._chat.render(conversation, altered)
        before_answer = "\n\n" * (self._tuning.mask_prompt and not conversation.continues)
        return Fragment("\n\n".join(filter(None, _texts(conversation))) + before_answer)

    def _render_replies(self, conversation: Conversation, altered: Counter[str]) -> Fragment:
        roles = {message.role for message in conversation.messages}
        if not (replies := [message for message in conversation.messages if message.learned]):
            raise Fault(
                "no assistant turn",
                f"the roles are {sorted(roles)}, and no 'assistant' message has the weight 1, so there is nothing to "
                "train on. Add one, or rename a role",
            )
        for role in roles.difference(ROLES):
            self.hints["role"] = (
                f"Messages with the role {role!r} are not learned. Rename it 'assistant' if they are replies, or "
                "else 'user' or 'system'."
            )
        for reply in replies:
            if _LISTED_PARTS.match(reply.content):
                altered["replies that are JSON text of content parts, and are learned as that text. Give a list"] += 1
            if not (reply.content.strip() or reply.calls or reply.reasoning or reply.extra):
                self.hints["empty"] = (
                    "Some replies are empty, which teaches the model to stop at once. Give them the weight 0, or "
                    "remove the record if it has no other reply to learn."
                )
        return (self._chat.render if self._chat else _without_template)(conversation, altered)

    def _render(self, conversation: Conversation, altered: Counter[str]) -> Fragment:
        fragment = (self._render_prompt if self._tuning.prompts else self._render_replies)(conversation, altered)
        if (clean := replace_surrogates(fragment.text)) is fragment.text:
            return fragment
        altered[SURROGATES] += 1
        return fragment._replace(text=clean)

    def read(self, fields: Any) -> Rendered:
        if not isinstance(fields, RECORD):
            if not (self._tuning.prompts and isinstance(fields, str)):
                raise Fault("unknown schema", f"expected a record with fields, not {fields!r:.60}. Fix the record")
            fields = {"prompt": fields}
        if isinstance(fields, TableRow):
            fields = {name: _without_nulls(value) for name, value in fields.items()}
        fields, prompt = self._speller.spell(fields), None
        for name in self._nested:
            if (value := look_up(fields, name)) is not MISSING:
                fields = {**fields, name: value}
        altered: Counter[str] = Counter()
        if (self._outer or possible_flags(tuple(fields))) and not self._tuning.prompts:
            for name in "", *self._outer:
                if isinstance(own := look_up(fields, name) if name else fields, RECORD):
                    check_record(own, self._data, altered, is_pair=self._tuning.preferences, within=name and f"{name}.")
        record = Record(fields, self._named, altered, has_template=self._tuning.chat, prompts=self._tuning.prompts)
        if self._tuning.prompts:
            conversations = record.prompt(verbatim=not self._strip)
        elif not self._tuning.preferences:
            conversations = record.conversation(verbatim=not self._strip)
        elif conversations := record.pair(verbatim=not self._strip):
            if others := record.guessed_prompt_beside:
                self.hints["prompt"] = (
                    f"Some pairs have no prompt, so the common start of their sides was taken for it. If it is in one "
                    f"of {others}, name that with text_field= (--text-field)."
                )
            pairs = zip(*(side.messages for side in conversations), strict=False)
            messages = conversations[0].messages[: next(i for i, (a, b) in enumerate(pairs) if a != b)]
            prompt = replace_surrogates("\n\n".join(m.content.strip() for m in messages if m.role != "system"))
        if record.unread and not self._tuning.prompts:
            count_inner_flags(record.unread, "record", altered, (*self._data, *self._outer))
        fragments = [self._render(each, altered) for each in conversations]
        if len(fragments) == 2 and fragments[0].text == fragments[1].text:
            altered["pairs whose two sides give the same text, and so show no preference"] += 1
        return Rendered(fragments, prompt, record.unread, altered, conversations)

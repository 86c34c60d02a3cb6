"""Turns a fine-tuning record into the texts of its documents, with the ranges to learn."""

import functools
from collections import Counter
from typing import Any, NamedTuple, cast

from fastloader.text.conversations.chat import Chat
from fastloader.text.conversations.messages import ROLES, Conversation
from fastloader.text.conversations.options import Tuning
from fastloader.text.conversations.shapes import MAIN_FIELDS, OTHER_FIELDS, Record
from fastloader.text.fragments import MAX_UNBROKEN, SURROGATES, Fragment, replace_surrogates
from fastloader.text.readers.base import Fault, Wanted
from fastloader.tokenizers import Tokenizer
from fastloader.tokenizers.huggingface import HuggingFace

_chat = functools.lru_cache(maxsize=4)(Chat)  # every task makes a reader, and compiling a template is slow


class Rendered(NamedTuple):
    fragments: list[Fragment]  # one for each document: none if the record is blank, and two for a preference pair
    prompt: str | None  # the common prompt, for a preference pair
    unread: dict[str, Any]
    altered: Counter[str]


def _without_template(conversation: Conversation, altered: Counter[str]) -> Fragment:
    """Joins the messages with blank lines, like the fields of plain text. Only the last message is learned."""
    *before, answer = messages = conversation.messages
    if conversation.tools or conversation.options or any(m.calls or m.reasoning for m in messages):
        raise Fault("needs a chat template", "mask_prompt=True cannot show tools, reasoning or options. Use chat=True")
    if not answer.learned or not answer.content.strip():
        detail = f"mask_prompt=True learns the last message, which is {answer.role}: {answer.content!r:.40}"
        raise Fault("no assistant turn", f"{detail}. End with a reply to learn, or use chat=True")
    if n_replies := sum(message.learned for message in before):
        altered["earlier replies that became part of the prompt"] += n_replies
    parts = [message.content if conversation.continues else message.content.strip() for message in messages]
    prompt = "\n\n".join(filter(None, parts[:-1]))
    prompt += "\n\n" * bool(prompt and not conversation.continues)
    if len(text := prompt + parts[-1]) > MAX_UNBROKEN:
        raise Fault("record too large", f"the limit is {MAX_UNBROKEN:,} characters. Shorten the record")
    return Fragment(text, turns=((len(prompt), len(text)),))


class ConversationReader:
    """Renders fine-tuning records. `named` holds the names in `text_field`, and `hints` collects warnings by kind."""

    def __init__(
        self, tuning: Tuning, tokenizer: Tokenizer, named: tuple[str, ...], keep: tuple[str, ...], strip: bool
    ) -> None:
        self._tuning, self._named, self._strip = tuning, named, strip
        self._chat = _chat(cast(HuggingFace, tokenizer), tuning) if tuning.chat else None
        main = (*named, "chosen", "rejected") if named and tuning.preferences else named or MAIN_FIELDS
        self.wanted = Wanted(main, (*OTHER_FIELDS, *keep), sample_rest=True, as_json=(*main, *OTHER_FIELDS))
        self.hints: dict[str, str] = {}
        if self._chat and (unread := self._chat.unread_options):
            self.hints["options"] = f"The chat template does not read {unread}. Check the names in template_options."

    def _render(self, conversation: Conversation, altered: Counter[str]) -> Fragment:
        roles = {message.role for message in conversation.messages}
        if not any(message.learned for message in conversation.messages):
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
        if any(
            m.learned and not (m.content.strip() or m.calls or m.reasoning or m.extra) for m in conversation.messages
        ):
            self.hints["empty"] = (
                "Some replies are empty, which teaches the model to stop at once. Give them the weight 0."
            )
        fragment = (self._chat.render if self._chat else _without_template)(conversation, altered)
        if (clean := replace_surrogates(fragment.text)) is fragment.text:
            return fragment
        altered[SURROGATES] += 1
        return fragment._replace(text=clean)

    def read(self, fields: Any) -> Rendered:
        record, prompt = Record(fields, self._named, has_template=self._tuning.chat), None
        altered: Counter[str] = Counter()
        if self._tuning.preferences:
            conversations = record.pair(verbatim=not self._strip)
            if others := record.guessed_prompt_beside:
                self.hints["prompt"] = (
                    f"Some pairs have no prompt, so the common start of their sides was taken for it. If it is in one "
                    f"of {others}, name that with text_field= (--text-field)."
                )
            pairs = zip(*(side.messages for side in conversations), strict=False)
            messages = conversations[0].messages[: next(i for i, (a, b) in enumerate(pairs) if a != b)]
            prompt = replace_surrogates("\n\n".join(m.content.strip() for m in messages if m.role != "system"))
        else:
            conversations = record.conversation(verbatim=not self._strip)
        return Rendered([self._render(each, altered) for each in conversations], prompt, record.unread, altered)

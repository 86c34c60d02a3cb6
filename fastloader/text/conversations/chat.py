"""Renders a conversation with a chat template, checks that all of it is shown, and locates the replies."""

import functools
import itertools
import json
from collections import Counter
from typing import NamedTuple

from fastloader.text.conversations.marking import CALL, CONTENT, REASONING, THOUGHT, Marked, Passage, Rendering
from fastloader.text.conversations.messages import REASONING_KEYS, Conversation, function_of, said
from fastloader.text.conversations.options import RESERVED_VARIABLES, Tuning
from fastloader.text.conversations.template import Template
from fastloader.text.conversations.turns import Controls, Turn, TurnFinder, no_mask
from fastloader.text.fragments import MAX_UNBROKEN, Fragment
from fastloader.text.readers.base import Fault
from fastloader.tokenizers.huggingface import HuggingFace

_MUST_BE_SHOWN = ("function_calls", "functions", "tools", "refusal")  # keys of a message that some templates read
_NEVER_SHOWN = ("id", "tool_call_id", *REASONING_KEYS)  # reasoning is checked by its text, under whichever key


class _Outline(NamedTuple):
    """How a template renders plain messages with one sequence of roles, whatever their content.

    `gaps` is the template's text around the messages. Each turn's `start` is an offset from the start of its message's
    content, and its `end` an offset from the end.
    """

    gaps: list[str]
    turns: list[Turn]


def _not_shown(what: str) -> Fault:
    return Fault(
        "not shown by the chat template",
        f"the chat template leaves out {what}. Remove it, or show it with chat_template= or template_options=",
    )


def _described(passage: Passage) -> str:
    where = "a tool" if passage.message < 0 else f"the {passage.kind} of message {passage.message}"
    return f"{where}, {passage.text!r:.60}"


def _fragment(conversation: Conversation, text: str, turns: list[Turn], eos: str) -> Fragment:
    """Inserts the end token after each reply that lacks one, and records the ranges of the replies to learn."""
    strings, ranges, copied, shift = [], [], 0, 0
    for turn in turns:
        start = turn.start + shift
        if not turn.closed:
            strings += [text[copied : turn.end], eos]
            copied, shift = turn.end, shift + len(eos)
        if conversation.messages[turn.message].learned:
            ranges.append((start, turn.end + shift))
    return Fragment("".join([*strings, text[copied:]]), turns=tuple(ranges))


class _Renderer:
    """Renders conversations with one template. Its caches never make a result depend on earlier records."""

    def __init__(self, template: Template, controls: Controls) -> None:
        self.template, self._controls, self._closes = template, controls, controls.are_used_by(template)
        self._outline = functools.lru_cache(maxsize=512)(self._find_outline)

    def _mark(self, conversation: Conversation, text: str) -> tuple[Marked, Rendering]:
        for inside_tags in False, True:
            marked = Marked(conversation, inside_tags=inside_tags)
            try:
                if (rendering := Rendering.of(self.template.render(marked.conversation))).text == text:
                    return marked, rendering
            except Fault:
                continue
        raise no_mask("lets a message's content change the text around it")

    def _check_passages(self, marked: Marked, whole: Rendering, finder: TurnFinder, altered: Counter[str]) -> None:
        """Raises if the template leaves out a passage, unless it does so by design, which is counted in `altered`.

        Reasoning, or text beside a call, is dropped by design if the template shows it when its reply comes last.
        """
        shown, by_design, messages = whole.shown(), set(), marked.conversation.messages
        for k, passage in enumerate(marked.passages):
            if k in shown:
                continue
            i = passage.message
            kind = passage.kind, i >= 0 and bool(messages[i].calls), i == len(messages) - 1
            if kind not in by_design:
                may_drop = passage.kind in (REASONING, THOUGHT) or kind[:2] == (CONTENT, True)
                if not (may_drop and (prefix := finder.prefix(i + 1)) and k in prefix.shown()):
                    raise _not_shown(_described(passage))
                by_design.add(kind)
            what = "text beside a call" if passage.kind == CONTENT else "reasoning"
            altered[f"earlier replies whose {what} the chat template drops"] += 1

    def _check_keys(self, conversation: Conversation, text: str, turns: list[Turn], altered: Counter[str]) -> None:
        for i, message in enumerate(conversation.messages):
            for key, value in message.extra.items():
                is_label = key in _NEVER_SHOWN or (key, message.role) == ("name", "tool")
                if key in _MUST_BE_SHOWN and value and key not in self.template.words:
                    raise _not_shown(f"{key!r} of message {i}, {value!r:.60}")
                if isinstance(value, str) and value and not is_label and key not in self.template.words:
                    altered[f"messages whose {key!r} the chat template does not read"] += 1
            if message.calls:
                reply = "".join(text[turn.start : turn.end] for turn in turns if turn.message == i)
                for key in (key for call in message.calls for key in function_of(call)["arguments"]):
                    if str(key).isascii() and str(key).isidentifier() and key not in reply and reply:
                        raise _not_shown(f"the argument {key!r} of a {CALL} in message {i}")

    def _locate(self, conversation: Conversation, text: str, altered: Counter[str]) -> tuple[Rendering, list[Turn]]:
        marked, whole = self._mark(conversation, text)
        finder = TurnFinder(self.template, self._controls, self._closes, marked, whole)
        self._check_passages(marked, whole, finder, altered)
        self._check_keys(conversation, text, turns := finder.turns(), altered)
        return whole, turns

    def _find_outline(self, roles: tuple[str, ...], options: str) -> _Outline | None:
        sample = Conversation([said(role, f"Sample {i}") for i, role in enumerate(roles)], (), json.loads(options))
        try:
            (text, markers), turns = self._locate(sample, self.template.render(sample), Counter())
        except Fault:
            return None
        if [number for _, number in markers] != list(range(2 * len(roles))):
            return None
        edges = [0, *(position for position, _ in markers), len(text)]
        return _Outline(
            [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)],
            [Turn(i, start - edges[2 * i + 1], end - edges[2 * i + 2], closed) for i, start, end, closed in turns],
        )

    def _by_outline(self, conversation: Conversation, text: str) -> list[Turn] | None:
        """Finds the turns of a plain conversation without rendering again. None if `text` does not fit the outline."""
        roles, contents, _, reasoning, calls, extra = zip(*conversation.messages, strict=True)
        if conversation.tools or any(reasoning) or any(calls) or any(extra) or "</think>" in "".join(contents):
            return None
        try:
            outline = self._outline(roles, json.dumps(conversation.options) if conversation.options else "{}")
        except (TypeError, ValueError):  # the options are not JSON
            return None
        if outline is None:
            return None
        strings = [""] * (2 * len(roles) + 1)
        strings[::2] = outline.gaps
        for shown in contents, map(str.strip, contents):
            strings[1::2] = shown
            if "".join(strings) == text:
                ends = list(itertools.accumulate(map(len, strings)))
                return [Turn(i, ends[2 * i] + a, ends[2 * i + 1] + b, closed) for i, a, b, closed in outline.turns]
        return None

    def render(self, conversation: Conversation, altered: Counter[str]) -> Fragment:
        if len(text := self.template.render(conversation)) > MAX_UNBROKEN:
            raise Fault("record too large", f"the limit is {MAX_UNBROKEN:,} characters. Split the conversation")
        found: Counter[str] = Counter()
        turns = self._by_outline(conversation, text) or self._locate(conversation, text, found)[1]
        for name in conversation.options.keys() - self.template.words:
            found[f"conversations with the option {name!r}, which the chat template does not read"] += 1
        if found:
            altered.update(found)
        return _fragment(conversation, text, turns, self._controls.given_eos or "")


class Chat:
    """Renders with a tokenizer's templates. `unread_options` lists the `template_options` that no template mentions."""

    def __init__(self, tokenizer: HuggingFace, tuning: Tuning) -> None:
        options = json.loads(tuning.options)
        eos_id = tokenizer.eos_id
        eos = None if eos_id is None else tokenizer.named_tokens.get("eos_token") or tokenizer.decode([eos_id])
        controls = Controls(tokenizer.special_tokens, eos, tuning.eos_token)
        variables = ({"eos_token": controls.eos} if controls.eos else {}) | tokenizer.named_tokens | options
        texts = filter(None, (tuning.template, tuning.tool_template))
        self._renderers = [_Renderer(Template(text, variables), controls) for text in texts]
        self.unread_options = [name for name in options if all(name not in r.template.words for r in self._renderers)]

    def render(self, conversation: Conversation, altered: Counter[str]) -> Fragment:
        """Returns the text and the ranges to learn. What the template drops by design is counted in `altered`."""
        if conversation.options and (taken := [name for name in RESERVED_VARIABLES if name in conversation.options]):
            raise Fault("bad messages", f"'chat_template_kwargs' sets {taken[0]!r}. Remove that")
        default, for_tools = self._renderers[0], self._renderers[-1]
        if conversation.tools:
            return for_tools.render(conversation, altered)
        try:
            return default.render(conversation, altered)
        except Fault:
            if for_tools is default or not any(message.calls for message in conversation.messages):
                raise
            return for_tools.render(conversation, altered)

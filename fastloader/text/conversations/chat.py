"""Renders a conversation with a chat template, checks that all of it is shown, and locates the replies."""

import contextlib
import functools
import itertools
import json
from collections import Counter
from typing import NamedTuple

from fastloader.corpus.spelling import FLAGS
from fastloader.text.conversations.marking import CALL, CONTENT, REASONING, THOUGHT, Marked, Passage, Rendering
from fastloader.text.conversations.messages import REASONING_KEYS, Conversation, function_of, said
from fastloader.text.conversations.options import RESERVED_VARIABLES, Tuning
from fastloader.text.conversations.special import SpecialText
from fastloader.text.conversations.template import Template
from fastloader.text.conversations.turns import Controls, Turn, TurnFinder, no_mask
from fastloader.text.fragments import Fragment
from fastloader.text.readers.base import Fault
from fastloader.tokenizers.base import COMMON_TOKENS
from fastloader.tokenizers.huggingface import ESCAPE, HuggingFace

MAX_CALLING_REPLIES = 2000  # each costs a rendering of the conversation up to it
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


def _holes(conversation: Conversation, marked: Marked, whole: Rendering) -> list[tuple[int, int]]:
    """Returns the ranges of the rendered text that show the parts of replies that are not learned."""
    positions, holes = {number: position for position, number in reversed(whole.markers)}, []
    contents = {passage.message: k for k, passage in enumerate(marked.passages) if passage.kind == CONTENT}
    for i, message in enumerate(conversation.messages):
        if not message.holes or (i in contents and 2 * contents[i] not in positions):  # dropped by design
            continue
        content, origin = message.content, len(whole.text)
        if i in contents:  # the passage is the end of the content, after any <think> block
            passage = marked.passages[contents[i]]
            origin = positions[2 * contents[i]] - passage.start - (len(content) - len(passage.text))
        is_trimmed = not whole.text.startswith(content, origin)
        low, high = (len(content) - len(content.lstrip()), len(content.rstrip())) if is_trimmed else (0, len(content))
        for start, end in ((max(start, low), min(end, high)) for start, end in message.holes):
            if not whole.text.startswith(content[start:end], origin + start):
                raise no_mask(f"rewrites message {i}, of which only a part is learned", "Flag the whole message")
            holes.append((origin + start, origin + end))
    return holes


def _fragment(
    conversation: Conversation, text: str, turns: list[Turn], eos: str, holes: list[tuple[int, int]]
) -> Fragment:
    """Inserts the end token after each reply that lacks one, and records the ranges of the replies to learn."""
    strings, ranges, copied, shift = [], [], 0, 0
    for turn in turns:
        start = turn.start + shift
        if not turn.closed:
            strings += [text[copied : turn.end], eos]
            copied, shift = turn.end, shift + len(eos)
        if conversation.messages[turn.message].learned:
            ranges.append((start, turn.end + shift))
    fragment = Fragment("".join([*strings, text[copied:]]), turns=tuple(ranges))
    if not holes:
        return fragment
    shifts = (len(eos) * sum(not turn.closed and turn.end <= start for turn in turns) for start, _ in holes)
    return fragment._replace(holes=tuple((a + n, b + n) for (a, b), n in zip(holes, shifts, strict=True)))


class _Renderer:
    """Renders conversations with one template. Its caches never make a result depend on earlier records."""

    def __init__(self, template: Template, controls: Controls) -> None:
        self.template, self._controls, self._closes = template, controls, controls.are_used_by(template)
        self._outline = functools.lru_cache(maxsize=512)(self._find_outline)

    def _mark(self, conversation: Conversation, text: str, *, prompt: bool = False) -> tuple[Marked, Rendering]:
        for inside_tags in False, True:
            marked = Marked(conversation, inside_tags=inside_tags)
            try:
                if (rendering := Rendering.of(self.template.render(marked.conversation, prompt=prompt))).text == text:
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
                if isinstance(value, str) and value and not (is_label or key in self.template.words or key in FLAGS):
                    altered[f"messages whose {key!r} the chat template does not read"] += 1
            if message.calls:
                reply = "".join(text[turn.start : turn.end] for turn in turns if turn.message == i)
                for key in (key for call in message.calls for key in function_of(call)["arguments"]):
                    if str(key).isascii() and str(key).isidentifier() and key not in reply and reply:
                        raise _not_shown(f"the argument {key!r} of a {CALL} in message {i}")

    def _locate(
        self, conversation: Conversation, text: str, altered: Counter[str]
    ) -> tuple[Rendering, list[Turn], list[tuple[int, int]]]:
        if (n := sum(bool(message.calls) for message in conversation.messages)) > MAX_CALLING_REPLIES:
            detail = f"{n:,} replies have tool calls, and the limit is {MAX_CALLING_REPLIES:,}. Split the conversation"
            raise Fault("record too large", detail)
        marked, whole = self._mark(conversation, text)
        finder = TurnFinder(self.template, self._controls, self._closes, marked, whole)
        self._check_passages(marked, whole, finder, altered)
        self._check_keys(conversation, text, turns := finder.turns(), altered)
        return whole, turns, _holes(conversation, marked, whole) if any(m.holes for m in conversation.messages) else []

    def _find_outline(self, roles: tuple[str, ...], options: str) -> _Outline | None:
        sample = Conversation([said(role, f"Sample {i}") for i, role in enumerate(roles)], (), json.loads(options))
        try:
            (text, markers), turns, _ = self._locate(sample, self.template.render(sample), Counter())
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
        roles, contents, _, reasoning, calls, extra, holes, _ = zip(*conversation.messages, strict=True)
        if conversation.tools or any(reasoning + calls + extra + holes) or "</think>" in "".join(contents):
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
        text = self.template.render(conversation)
        holes: list[tuple[int, int]] = []
        if not (turns := self._by_outline(conversation, text)):
            found: Counter[str] = Counter()  # it counts only if nothing is raised, as another template may be tried
            _, turns, holes = self._locate(conversation, text, found)
            altered.update(found)
        if conversation.options:
            self._check_options(conversation, altered)
        return _fragment(conversation, text, turns, self._controls.given_eos or "", holes)

    def _check_options(self, conversation: Conversation, altered: Counter[str]) -> None:
        for name in conversation.options.keys() - self.template.words:
            altered[f"conversations with the option {name!r}, which the chat template does not read"] += 1

    def render_prompt(self, conversation: Conversation, altered: Counter[str]) -> Fragment:
        """Returns the text that the model is given before its next reply."""
        text, found = self.template.render(conversation, prompt=True), Counter[str]()
        marked, whole = self._mark(conversation, text, prompt=True)
        self._check_passages(
            marked, whole, TurnFinder(self.template, self._controls, self._closes, marked, whole), found
        )
        self._check_keys(conversation, text, [], found)
        self._check_options(conversation, found)
        altered.update(found)
        if self._controls.given_eos or "add_generation_prompt" not in self.template.words:
            with contextlib.suppress(Fault):  # training may put more before a reply: its header, or added stop tokens
                answered = conversation._replace(messages=[*conversation.messages, said("assistant", "Sample")])
                trained = self.render(answered, Counter())
                text = text if text.startswith(given := trained.text[: trained.turns[0][0]]) else given
        return Fragment(text)


class Chat:
    """Renders with a tokenizer's templates.

    Attributes:
        unread_options: the `template_options` that no template mentions.
        unnamed_tokens: the variables for special tokens that a template mentions, and that have no value.
    """

    def __init__(self, tokenizer: HuggingFace, tuning: Tuning) -> None:
        options = json.loads(tuning.options)
        eos_id = tokenizer.eos_id
        eos = None if eos_id is None else tokenizer.named_tokens.get("eos_token") or tokenizer.decode([eos_id])
        controls = Controls(tokenizer.special_tokens, eos, tuning.eos_token)
        variables = ({"eos_token": controls.eos} if controls.eos else {}) | tokenizer.named_tokens | options
        self._special = SpecialText(tokenizer.special_tokens, tuning.escape_special_tokens)
        texts = filter(None, (tuning.template, tuning.tool_template))
        self._renderers = [_Renderer(Template(text, variables), controls) for text in texts]
        self._renders = [r.render_prompt if tuning.prompts else r.render for r in self._renderers]
        words = {word for renderer in self._renderers for word in renderer.template.words}
        self.unread_options = [name for name in options if name not in words]
        self.unnamed_tokens = [name for name in COMMON_TOKENS if name in words and name not in variables]

    def render(self, conversation: Conversation, altered: Counter[str]) -> Fragment:
        """Returns the text and the ranges to learn. What the template drops by design is counted in `altered`."""
        if conversation.options and (taken := [name for name in RESERVED_VARIABLES if name in conversation.options]):
            raise Fault("bad messages", f"'chat_template_kwargs' sets {taken[0]!r}. Remove that")
        checked = self._special.checked(conversation, altered)
        fragment = self._render(checked, altered)
        return fragment if checked is conversation else fragment._replace(n_escapes=fragment.text.count(ESCAPE))

    def _render(self, conversation: Conversation, altered: Counter[str]) -> Fragment:
        default, for_tools = self._renders[0], self._renders[-1]
        if conversation.tools:
            return for_tools(conversation, altered)
        try:
            return default(conversation, altered)
        except Fault:
            if for_tools is default or not any(message.calls for message in conversation.messages):
                raise
            return for_tools(conversation, altered)

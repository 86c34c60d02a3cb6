"""Finds what the model would generate in a rendered conversation: from each generation prompt through a stop token.

Markers locate the text of every message. The template adds text in the gaps between markers, and each gap must be split
between prompt and reply. To do that, we render the conversation up to a reply, to see where the generation prompt ends,
and through the reply, to see how it is closed. Such a prefix is compared with the full rendering only from its last
marker, the *anchor*, because many templates rewrite earlier turns. Equal gaps are split in the same way, so a long
conversation needs no more renderings than a short one unless its gaps differ, as when they hold the arguments of calls.
"""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fastloader.text.conversations.marking import CALL, Marked, Rendering
from fastloader.text.conversations.messages import Conversation, said
from fastloader.text.conversations.template import Template
from fastloader.text.readers.base import Fault

_PLACEHOLDER = "\U0010fffb"


class Turn(NamedTuple):
    """The range of characters of a reply. If it is not `closed`, the end token must still be inserted at `end`."""

    message: int
    start: int
    end: int
    closed: bool = True


class _Anchor(NamedTuple):
    position: int
    marker: int
    message: int


def no_mask(why: str, remedy: str = "Pass another chat_template=") -> Fault:
    return Fault("no mask", f"the mask cannot be derived: the chat template {why}. {remedy}")


def any_of(tokens: Iterable[str]) -> str:
    """Returns a regular expression that matches any of `tokens`, preferring the longest."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


class Controls:
    """The tokens that can close a reply. `eos` is `given_eos`, the user's `eos_token=`, or else the tokenizer's."""

    def __init__(self, special: Iterable[str], eos: str | None, given_eos: str | None) -> None:
        self.eos, self.given_eos = given_eos or eos, given_eos
        pattern = any_of({*special, *filter(None, [self.eos])})
        self.token, self.next = re.compile(pattern), re.compile(rf"\s*({pattern})")
        self._unit = re.compile(rf"{pattern}|<[^<>\s]+>|\w+|.", re.S)

    def common(self, a: str, b: str) -> int:
        """Returns the length of the common prefix of `a` and `b`, without cutting a control token, tag or word."""
        if b.startswith(a):
            return len(a)
        pairs = zip(self._unit.finditer(a), self._unit.finditer(b), strict=False)
        return next((x.start() for x, y in pairs if x[0] != y[0]), len(b))

    def are_used_by(self, template: Template) -> bool:
        """Whether the template puts any control token after a reply."""
        try:
            text = template.render(Conversation([said("user", "Sample"), said("assistant", _PLACEHOLDER)]))
        except Fault:
            return True
        return bool(self.token.search(text.rpartition(_PLACEHOLDER)[2]))


class TurnFinder:
    """Finds the turns of one conversation. `whole` is `marked` rendered, and `closes` is `Controls.are_used_by`."""

    def __init__(self, template: Template, controls: Controls, closes: bool, marked: Marked, whole: Rendering) -> None:
        self._template, self._controls, self._closes = template, controls, closes
        self._marked, self._whole, self._text = marked, whole, whole.text
        self._messages = marked.conversation.messages
        self._tails: dict[tuple[object, ...], str | None] = {}

    def prefix(self, n: int, *, prompt: bool = False, then_reply: bool = False) -> Rendering | None:
        """Renders the first `n` messages. Returns None if the template refuses them."""
        if n == len(self._messages):
            return self._whole
        messages = self._messages[:n] + [said("assistant", _PLACEHOLDER)] * then_reply
        try:
            conversation = self._marked.conversation._replace(messages=messages)
            return Rendering.of(self._template.render(conversation, prompt=prompt))
        except Fault:
            return None

    def _after(self, anchor: _Anchor, rendering: Rendering | None) -> str | None:
        if rendering is None or anchor.marker < 0:
            return rendering and rendering.text
        positions = [position for position, marker in rendering.markers if marker == anchor.marker]
        is_name = self._marked.passages[anchor.marker // 2].kind == CALL
        return rendering.text[positions[0 if is_name else -1] :] if positions else None

    def _tail(self, find: Callable[[int, _Anchor], str | None], i: int, anchor: _Anchor, limit: int) -> str | None:
        between = [(m.role, bool(m.calls)) for m in self._messages[max(anchor.message, 0) : i + 1]]
        key = find.__name__, self._text[anchor.position : limit], *between
        if key not in self._tails:
            self._tails[key] = find(i, anchor)
        return self._tails[key]

    def _prompt(self, i: int, anchor: _Anchor) -> str | None:
        """Returns the text that the model is given between the anchor and reply `i`."""
        if i == 0 and (first := self._first_prompt(anchor)):
            return first
        prompt = self._after(anchor, self.prefix(i, prompt=True))
        if prompt and "add_generation_prompt" in self._template.words:
            return prompt
        # With no generation prompt, the model is given whatever comes before the text of a plain reply.
        head, found, _ = (self._after(anchor, self.prefix(i, then_reply=True)) or "").partition(_PLACEHOLDER)
        return prompt if not found or (prompt and head.rstrip(" ") == prompt) else head

    def _first_prompt(self, anchor: _Anchor) -> str | None:
        """Returns the prompt of a reply that opens the conversation, or None if there is no generation prompt.

        With no messages, a template may fail, or leave out a default system prompt. So we take the generation prompt
        from after a user's message, and look for it in the rendering of a first reply.
        """
        sample = self._marked.conversation._replace(messages=[said("user", "Sample")])
        try:
            bare, prompted = (Rendering.of(self._template.render(sample, prompt=p)).text for p in (False, True))
        except Fault:
            return None
        opening = prompted[self._controls.common(bare, prompted) :]
        head = (self._after(anchor, self.prefix(0, then_reply=True)) or "").partition(_PLACEHOLDER)[0]
        # Match as much of the generation prompt as is there. Its end may open reasoning that the rendered reply lacks.
        length, at = max(
            ((self._controls.common(opening, head[at:]), at) for at in range(max(0, len(head) - 256), len(head))),
            default=(0, 0),
        )
        return head[:at] + opening if opening[:length].strip() else head if opening else None

    def _closing(self, i: int, anchor: _Anchor) -> str | None:
        """Returns the text that follows the anchor when reply `i` is the last message."""
        return self._after(anchor, self.prefix(i + 1))

    def _start(self, i: int, anchor: _Anchor, limit: int) -> int:
        if (prompt := self._tail(self._prompt, i, anchor, limit)) is None:
            raise no_mask(f"cannot render the prompt of message {i}")
        if self._text.startswith(prompt, anchor.position):
            return anchor.position + len(prompt)
        # Usually the prompt ends by opening a section of reasoning that the rendered reply lacks.
        gap = self._text[anchor.position : limit]
        n = self._controls.common(prompt, gap)
        if not gap[n:].strip():
            return anchor.position + n
        bare = self._tail(self._bare, i, anchor, limit) or ""
        opening = prompt[(n_before := self._controls.common(bare, prompt)) :]
        if n > n_before or not opening:
            return anchor.position + n
        # The message before is closed differently when it is the last, so look for the generation prompt itself.
        length, at = max((self._controls.common(opening, gap[at:]), at) for at in range(n, min(len(gap), n + 256)))
        if opening[:length].strip():
            return anchor.position + at + length
        after_reply = anchor.message >= 0 and self._messages[anchor.message].role == "assistant"
        if n == n_before or after_reply:  # the model's turn goes on
            return anchor.position + n
        raise no_mask(f"does not open message {i} with its generation prompt")

    def _bare(self, i: int, anchor: _Anchor) -> str | None:
        return self._after(anchor, self.prefix(i))

    def _end(self, i: int, anchor: _Anchor, start: int, limit: int, reply_follows: bool) -> Turn:
        text, controls, first = self._text, self._controls, max(start, anchor.position)
        if (closing := self._tail(self._closing, i, anchor, limit)) is None:
            if self._messages[i].calls:
                raise no_mask(f"cannot render the conversation up to the call in message {i}")
            closing = ""
        n = controls.common(closing, text[anchor.position : limit])
        end = max(first, anchor.position + n)
        following = controls.next.match(text, end, limit)
        if self._closes:
            shared, unshared = list(controls.token.finditer(text, first, end)), controls.token.findall(closing, n)
            if ends := [token.end() for token in shared if token[0] == controls.eos]:
                return Turn(i, start, ends[-1])
            if following and unshared[-1:] == [following[1]]:
                return Turn(i, start, following.end())
            if shared and not text[shared[-1].end() : end].strip():
                return Turn(i, start, shared[-1].end())
            if following and (unshared or not closing):  # a final turn ends with a different stop token
                return Turn(i, start, following.end())
            if shared and not self._messages[i].calls:  # a separator follows the stop token
                return Turn(i, start, shared[0].end())
            if unshared and reply_follows:  # the template joins the two replies into one turn
                return Turn(i, start, end)
        # With no stop token in the reply, the model stops by opening the next speaker's turn.
        if following and (controls.given_eos in (None, following[1]) or self._messages[i].calls) and not reply_follows:
            return Turn(i, start, following.end())
        if controls.given_eos is None:
            remedy = "Name the token that should close each reply with eos_token= (--eos-token)"
            raise no_mask(f"does not end message {i} with a stop token", remedy)
        return Turn(i, start, first + len(text[first:end].rstrip()), closed=False)

    def _runs(self) -> list[tuple[int, list[_Anchor]]]:
        """Splits the anchors into runs that each belong to one message, as `(message, anchors)`.

        An empty reply gets a run with no anchors.
        """
        anchors, seen = [], set()
        for position, marker in self._whole.markers:
            passage = self._marked.passages[marker // 2]
            if marker not in seen or passage.message < 0 or self._messages[passage.message].role != "assistant":
                anchors.append(_Anchor(position, marker, passage.message))
            elif passage.kind != CALL:  # a call's name is often repeated with its result
                raise no_mask(f"does not render message {passage.message} exactly once")
            seen.add(marker)
        runs = [(i, list(run)) for i, run in itertools.groupby(anchors, lambda anchor: anchor.message)]
        anchored = {i for i, _ in runs}
        for i, message in enumerate(self._messages):
            if message.role == "assistant" and i not in anchored:
                runs.insert(next((k for k, run in enumerate(runs) if run[0] > i), len(runs)), (i, []))
        return runs

    def turns(self) -> list[Turn]:
        """Returns the turns in text order. A reply has two if the template puts its call's result inside it."""
        runs, anchor, started = self._runs(), _Anchor(0, -1, -1), set()
        replies = {i for i, message in enumerate(self._messages) if message.role == "assistant"}
        turns: list[Turn] = []
        for k, (i, run) in enumerate(runs):
            if i in replies:
                later = (runs[j][1] for j in range(k + 1, len(runs)))
                limit = next((anchors[0].position for anchors in later if anchors), len(self._text))
                if not run and self._closing(i, anchor) == self._bare(i, anchor):
                    raise no_mask(f"leaves out message {i}, which is empty", "Remove that message")
                start = run[0].position if i in started else self._start(i, anchor, run[0].position if run else limit)
                start = max(start, turns[-1].end if turns else 0)
                reply_follows = k + 1 < len(runs) and runs[k + 1][0] in replies
                turns.append(self._end(i, run[-1] if run else anchor, start, limit, reply_follows))
                started.add(i)
            anchor = run[-1] if run else anchor
        return turns

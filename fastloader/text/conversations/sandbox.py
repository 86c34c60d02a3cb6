"""Compiles a chat template in Jinja's sandbox, with limits on its output and its work."""

from collections.abc import Iterable, Sized
from typing import Any

from fastloader.text.fragments import MAX_UNBROKEN
from fastloader.text.readers.base import Fault

STEPS = "fastloader_steps"  # the variable that holds a list of one number: the steps that a rendering has left
_BASE_STEPS, _MAX_POWER_BITS = 1_000_000, 1 << 16
_SIZED = (str, list, tuple)
_DICT_ATTRIBUTES = frozenset(dir(dict))


def steps_for(n_messages: int) -> list[int]:
    """A step is a pass of a loop or a call of a macro. Some templates scan all the messages for each message."""
    return [_BASE_STEPS + 10 * n_messages**2]


def _too_large() -> Fault:
    detail = f"the limit on a chat template's text is {MAX_UNBROKEN:,} characters"
    return Fault("record too large", f"{detail}. Split the conversation, or fix chat_template=")


def _counted(items: Any, steps: list[int]) -> Any:
    if type(items) is not list and not isinstance(items, Sized):
        items = list(items)
    steps[0] -= len(items)
    if steps[0] < 0:
        limit = (
            f"{_BASE_STEPS:,} passes of loops and calls of macros, plus ten times the square of the number of messages"
        )
        raise Fault("refused by the chat template", f"the limit on its work is {limit}. Fix chat_template=")
    return items


def _bounded(value: Any) -> Any:
    if isinstance(value, _SIZED) and len(value) > MAX_UNBROKEN:
        raise _too_large()
    return value


def _joined(strings: Iterable[str]) -> str:
    taken, size = [], 0
    for string in strings:
        taken.append(string)
        if (size := size + len(string)) > MAX_UNBROKEN:
            raise _too_large()
    return "".join(taken)


def _add_limits(tree: Any) -> None:
    from jinja2 import nodes

    def counted(node: Any) -> Any:
        return nodes.Filter(node, "fastloader_counted", [nodes.Name(STEPS, "load")], [], None, None)

    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Assign))):
        if isinstance(node, nodes.For):
            node.iter = counted(node.iter)
        if isinstance(node, nodes.Macro) or getattr(node, "recursive", False):
            node.body.insert(0, nodes.ExprStmt(counted(nodes.Const("1"))))
        if isinstance(node, nodes.Assign) and not isinstance(node.node, nodes.Const | nodes.Name | nodes.Getitem):
            node.node = nodes.Filter(node.node, "fastloader_bounded", [], [], None, None)
    tree.set_lineno(1)


def compile_template(text: str, filters: dict[str, Any], functions: dict[str, Any]) -> Any:
    """Returns a Jinja template, which must be rendered with the variable `STEPS`."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    verdicts: dict[tuple[type, str], bool] = {}

    class Sandbox(ImmutableSandboxedEnvironment):
        intercepted_binops = frozenset(("*", "**"))
        concat = staticmethod(_joined)

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            for items, n in (left, right), (right, left):
                if (
                    operator == "*"
                    and isinstance(items, _SIZED)
                    and isinstance(n, int)
                    and len(items) * n > MAX_UNBROKEN
                ):
                    raise _too_large()
            if isinstance(left, int) and isinstance(right, int):
                bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
                if bits > _MAX_POWER_BITS:
                    raise _too_large()
            return super().call_binop(context, operator, left, right)

        def getattr(self, obj: Any, attribute: str) -> Any:
            """Reads `message.role` without the exception that Jinja would raise and catch first."""
            if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
                return obj[attribute]
            return super().getattr(obj, attribute)

        def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
            """Caches the check, which is half of a simple template's time and depends only on the type and name."""
            if (key := (type(obj), attr)) not in verdicts:
                verdicts[key] = super().is_safe_attribute(obj, attr, value)
            return verdicts[key]

    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters |= filters | {"fastloader_counted": _counted, "fastloader_bounded": _bounded}
    environment.globals |= functions
    _add_limits(tree := environment.parse(text))
    tree.set_environment(environment)
    template = environment.from_string(tree)
    template.globals = dict(template.globals)  # every rendering copies them, which is slow for a ChainMap
    return template

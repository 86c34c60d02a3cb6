"""Compiles a chat template in Jinja's sandbox, with limits on its output and its work."""

import functools
import re
from collections.abc import Callable, Iterable, Sized
from typing import Any

from fastloader.text.conversations.sizes import GROWTH, bounded, check, checked_result, listed, size_of
from fastloader.text.fragments import MAX_UNBROKEN
from fastloader.text.readers.base import Fault

STEPS = "fastloader_steps"  # the variable that holds a list of one number: the steps that a rendering has left
_BASE_STEPS = 1_000_000
_DICT_ATTRIBUTES = frozenset(dir(dict))
_JINJAS_OWN = ("_loop_vars", "_block_vars")  # keywords that it adds to calls


def steps_for(n_messages: int) -> list[int]:
    """A step is a pass of a loop or a call of a macro. Some templates scan all the messages for each message."""
    return [_BASE_STEPS + 10 * n_messages**2]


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


def _joined(strings: Iterable[str]) -> str:
    taken, size = [], 0
    for string in strings:
        taken.append(string)
        if (size := size + len(string)) > MAX_UNBROKEN:
            check(size)
    return "".join(taken)


def _limited(name: str, function: Any) -> Callable[..., Any]:
    """Applies the limit on sizes to a filter or a test."""
    growth, at = GROWTH.get(name), int(hasattr(function, "jinja_pass_arg"))  # Jinja's own argument comes first

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        if growth:
            args = tuple(map(listed, args))
            check(growth(*args[at:], **kwargs))
        return checked_result(name, function(*args, **kwargs))

    return limited


def _add_limits(node: Any, parent: Any = None) -> Any:
    """Counts the steps of loops and macros, and measures what literals, `+` and `~` put together."""
    from jinja2 import nodes

    def counted(node: Any) -> Any:
        return nodes.Filter(node, "fastloader_counted", [nodes.Name(STEPS, "load")], [], None, None)

    for name, value in node.iter_fields():
        if isinstance(value, list):
            value[:] = [_add_limits(item, node) if isinstance(item, nodes.Node) else item for item in value]
        elif isinstance(value, nodes.Node):
            setattr(node, name, _add_limits(value, node))
    if isinstance(node, nodes.For):
        node.iter = counted(node.iter)
    if isinstance(node, nodes.Macro) or getattr(node, "recursive", False):
        node.body.insert(0, nodes.ExprStmt(counted(nodes.Const("1"))))
    if isinstance(node, nodes.Filter):  # or Jinja would write its result on constants into the template's code
        node.as_const = functools.partial(nodes.Expr.as_const, node)  # type: ignore[method-assign]
    is_sum = isinstance(node, nodes.Add | nodes.Concat) and not isinstance(parent, nodes.Add | nodes.Output)
    is_collection = isinstance(node, nodes.List | nodes.Tuple | nodes.Dict) or node in (
        nodes.Name(name, "load") for name in ("varargs", "kwargs")
    )
    if is_sum or (is_collection and getattr(node, "ctx", "load") == "load"):
        return nodes.Filter(node, "fastloader_bounded", [], [], None, None)
    return node


def compile_template(text: str, filters: dict[str, Any], functions: dict[str, Any]) -> Any:
    """Returns a Jinja template, which must be rendered with the variable `STEPS`."""
    from jinja2.runtime import LoopContext
    from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
    from jinja2.utils import Namespace

    verdicts: dict[tuple[type, str], bool] = {}

    class Opaque(Namespace):
        """A namespace can change after it was measured, so printing one does not show its values."""

        def __repr__(self) -> str:
            return "<Namespace>"

    class Measuring(SandboxedFormatter):
        """Checks each field of `str.format`, whose widths may themselves be fields."""

        size = 0

        def format_field(self, value: Any, spec: str) -> Any:
            self.size = check(self.size + size_of(value) + sum(map(int, re.findall(r"\d+", spec))))
            return super().format_field(value, spec)

    class Sandbox(ImmutableSandboxedEnvironment):
        intercepted_binops = frozenset(("*", "**", "%"))
        concat = staticmethod(_joined)

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            check(GROWTH[operator](left, right))
            return super().call_binop(context, operator, left, right)

        def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            name = getattr(function, "__name__", "")
            if name in ("format", "format_map"):
                values = (args, kwargs) if name == "format" else ((), *args)
                Measuring(self).vformat(function.__wrapped__.__self__, *values)
            elif name in GROWTH:
                args = tuple(map(listed, args))
                given = (*args, function.__self__) if name == "join" else (function.__self__, *args)
                check(GROWTH[name](*given, **{k: v for k, v in kwargs.items() if k not in _JINJAS_OWN}))
            return checked_result(name, super().call(context, function, *args, **kwargs))

        def getattr(self, obj: Any, attribute: str) -> Any:
            """Reads `message.role` without raising and catching an exception first, and `loop.last` unchecked."""
            if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
                return obj[attribute]
            if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
                return getattr(obj, attribute)
            return super().getattr(obj, attribute)

        def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
            """Caches the check, which is half of a simple template's time and depends only on the type and name."""
            if (key := (type(obj), attr)) not in verdicts:
                verdicts[key] = super().is_safe_attribute(obj, attr, value)
            return verdicts[key]

    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters = {name: _limited(name, own) for name, own in (environment.filters | filters).items()}
    environment.filters |= {"fastloader_counted": _counted, "fastloader_bounded": bounded}
    environment.tests |= {name: _limited(name, own) for name, own in environment.tests.items() if name in GROWTH}
    environment.globals |= functions | {"namespace": Opaque}
    del environment.globals["lipsum"]  # random text, of any length
    (tree := _add_limits(environment.parse(text))).set_lineno(1)
    tree.set_environment(environment)
    template = environment.from_string(tree)
    template.globals = dict(template.globals)  # every rendering copies them, which is slow for a ChainMap
    return template

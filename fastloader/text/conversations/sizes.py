"""The limit on the size of each value that a chat template computes.

Most operations return at most a few times what they are given, so their result is measured afterwards. Those in
`GROWTH` can multiply their arguments, so they are refused before they run if they could add more than the limit.
"""

import re
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Sized, ValuesView
from typing import Any

from fastloader.text.fragments import MAX_UNBROKEN
from fastloader.text.readers.base import Fault

_ITEM = 8  # an item of a list or dict counts as this many characters, besides its own
_BIT = MAX_UNBROKEN >> 16  # what a bit of a product or a power counts as, since large integers are slow
_TEXT, _LISTS = (str, bytes), (list, tuple, set, KeysView, ValuesView, ItemsView)
_WIDTHS = re.compile(r"[%)][-+ #_^]*(\d*)\.?(\d*)")


def check(size: int) -> int:
    if size > MAX_UNBROKEN:
        detail = f"the limit on each value that a chat template computes is {MAX_UNBROKEN:,} characters"
        raise Fault("record too large", f"{detail}. Split the conversation, or fix chat_template=")
    return size


def _measure(value: Any) -> tuple[int, int]:
    """Returns about how long `value` is when printed, and the sum of the depths of its items. Stops at the limit."""
    size = depths = depth = 0
    level = [value]
    while level:
        inner: list[Any] = []
        for item in level:
            if isinstance(item, _TEXT):
                size += len(item)
            elif isinstance(item, int):
                size += item.bit_length() // 3
            elif isinstance(item, dict):
                size = check(size + 2 * _ITEM * len(item))
                inner += *item, *item.values()
            elif isinstance(item, _LISTS):
                size = check(size + _ITEM * len(item))
                inner += item
        level, depth, depths = inner, depth + 1, depths + (depth + 1) * len(inner)
    return check(size), depths


def size_of(value: Any) -> int:
    return check(len(value)) if type(value) is str else _measure(value)[0]


def bounded(value: Any) -> Any:
    size_of(value)
    return value


def _bounded_items(items: Iterable[Any]) -> Iterator[Any]:
    size = 0
    for item in items:
        size = check(size + _ITEM + size_of(item))
        yield item


def _weight(*arguments: Any) -> int:
    """A number may be a width or a count, so it weighs as much as its value."""
    return sum(abs(value) if isinstance(value, int) else size_of(value) for value in arguments)


def _at_each(places: Callable[[Any], int]) -> Callable[..., int]:
    """For an operation that puts its arguments at each of some places in its subject."""
    return lambda subject, *args, **named: (n := _weight(*args, *named.values())) and n * places(subject)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else len(str(value))


def _formatted(text: Any, /, *values: Any, **named: Any) -> int:
    if isinstance(text, int | float):
        return 0
    text, values = str(text), values[0] if values and isinstance(values[0], tuple) else (*values, named)
    widths = sum(int(digits or 0) for match in _WIDTHS.finditer(text) for digits in match.groups())
    return int(widths + (1 + text.count("%(")) * (_weight(*values) if "*" in text else size_of(values)))


def _replaced(text: Any, old: Any, new: Any, count: Any = None) -> int:
    text, old = (text, old) if isinstance(text, bytes) and isinstance(old, bytes) else (str(text), str(old))
    return int(text.count(old) * size_of(new))


def _translated(text: Any, table: Any, *_: Any) -> int:
    return len(text) * max(map(size_of, table.values() if isinstance(table, dict) else table or ()), default=0)


def _multiplied(left: Any, right: Any) -> int:
    if isinstance(left, int) and isinstance(right, int):
        return (left.bit_length() + right.bit_length()) * _BIT
    return _weight(left) * _weight(right)


def _raised(base: Any, power: Any) -> int:
    return base.bit_length() * power * _BIT if isinstance(base, int) and isinstance(power, int) else 0


# By the name of a filter, test, method or operator: the most that it can add, given its subject and its arguments.
GROWTH: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _at_each(lambda _: 1)),
    **dict.fromkeys(("join", "sort", "groupby", "expandtabs", "urlize"), _at_each(_length)),
    **dict.fromkeys(("%", "format", "divisibleby", "odd", "even"), _formatted),
    "batch": lambda _, linecount, fill_with=None: 0 if fill_with is None else _multiplied([fill_with], linecount),
    "slice": lambda _, slices, fill_with=None: _multiplied([fill_with], slices),
    "indent": _at_each(lambda text: len(str(text).splitlines()) + 1),
    "tojson": _at_each(lambda value: 1 + _measure(value)[1]),
    "wordwrap": lambda text, *args, **named: _length(text) * max(map(size_of, (0, *args, *named.values()))),
    "pprint": lambda value: 0 if isinstance(value, str) else size_of(value) ** 2 // _ITEM,  # it indents by the keys
    "round": lambda _, precision=0, method=None: _raised(10, _weight(precision)),
    "strftime": lambda _, text: _formatted(text),
    "replace": _replaced,
    "translate": _translated,
    "*": _multiplied,
    "**": _raised,
}
_NEW_ITEMS = ("map", "groupby", "fromkeys", "dict")  # other lists and dicts are picked from a value that was measured


def listed(value: Any) -> Any:
    """Reads an iterator, so that its items can be counted before they are used."""
    return list(value) if isinstance(value, Iterator) else value


def checked_result(name: str, result: Any) -> Any:
    if isinstance(result, _TEXT):
        check(len(result))
    elif name in _NEW_ITEMS:
        return _bounded_items(result) if isinstance(result, Iterator) else bounded(result)
    return result

"""No single filter, test, method or operator of a chat template takes memory out of proportion to the limit."""

import jinja2.sandbox
import pytest

from fastloader.text.conversations.sandbox import STEPS, compile_template, steps_for
from helpers import run_python

# Tries everything that Jinja and the built-in types offer, so a new filter or method that can multiply fails it too.
SWEEP = """
import datetime, json, re, resource, sys
import jinja2.defaults
from fastloader.text.conversations.sandbox import STEPS, compile_template, steps_for
from fastloader.text.readers.base import Fault

values = {"n": 10**10, "text": "a\\\\t\\\\n" * 4000, "big": "x" * 10**6, "items": [["a"]] * 4000, "words": ["a"] * 4000}
values |= {"spec": "%9999999999d{:9999999999}", "number": 7, "data": b"a\\\\t" * 4000, "table": {97: "x" * 10**6}}
functions = {"strftime_now": datetime.date.min.strftime}
filters = {"tojson": lambda value, indent=None, **options: json.dumps(value, indent=indent, **options)}
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))

def outcomes(expression, subjects=(None,), arguments=((),)):
    template = compile_template(expression, filters, functions)
    for x in subjects:
        for args in arguments:
            try:
                template.render(values, x=x, args=args, **{STEPS: steps_for(1)})
            except Fault as fault:
                yield fault.detail
            except MemoryError:
                sys.exit(f"{expression} ran out of memory on {x!r:.20} and {args!r:.40}")
            except Exception:
                pass

n, big = values["n"], values["big"]
arguments = [(), (n,), (big,), ("a", big), (n, big), (1, True, big), (values["words"],), (values["table"],)]
subjects = [values[name] for name in ("text", "items", "spec", "number")]
calls = {name: ("x|%s(*args)|list" % name, subjects) for name in jinja2.defaults.DEFAULT_FILTERS}
calls |= {"is " + name: ("x is %s(*args)" % name, subjects) for name in jinja2.defaults.DEFAULT_TESTS if name.isalpha()}
subjects = [*subjects, big, values["data"], values["table"]]
for name in {name for subject in subjects for name in dir(subject) if name[0] != "_"}:
    calls["." + name] = "x.%s(*args)" % name, [subject for subject in subjects if hasattr(subject, name)]
print(*sorted(name for name, (call, own) in calls.items() if list(outcomes("{{ %s }}" % call, own, arguments))))
for expression in sys.argv[1:]:
    print(*outcomes(expression))
"""
TOO_LARGE = [
    "{{ spec % 1 }}",
    "{{ '%*d' % (n, 1) }}",
    "{{ ('%(a)s' * 9999) % {'a': big} }}",
    "{{ '{:{}{}}'.format(1, 99999, '99999') }}",
    "{{ ('{a}' * 9999).format_map({'a': big}) }}",
    "{{ text|replace(new=big, old='a') }}",
    "{{ (text|safe).center(n) }}",
    "{{ (text|attr('ljust'))(n) }}",
    "{% for i in [1] %}{{ big.join(words|map('upper')) }}{% endfor %}",
    "{{ items|tojson(separators=(big, big)) }}",
    "{{ range(9999)|map('center', 10**6)|list }}",
    "{{ dict.fromkeys(range(9999), big) }}",
    "{{ [big] * 9999 }}",
    "{{ {big: words}|pprint }}",
    "{{ strftime_now('%999999999Y' + big) }}",
    "{{ '\"'" + "|tojson" * 40 + " }}",
    "{% set a = namespace(x=[big]) %}{% for i in range(20) %}{% set a.x = a.x + a.x %}{% endfor %}{{ a.x|join }}",
    "{% set a = namespace(x=big) %}{% for i in range(40) %}{% set a.x = [a.x, a.x] %}{% endfor %}{{ a.x }}",
    "{% macro m(x) %}{{ m(x ~ x) }}{% endmacro %}{{ m(big) }}",
    "{% macro m(i) %}{{ m(i - 1, varargs, varargs) if i else varargs }}{% endmacro %}{{ m(40, big) }}",
]


@pytest.mark.slow
def test_every_operation_is_bounded_under_a_cap_on_memory():
    refused, *lines = run_python(SWEEP, *TOO_LARGE).splitlines()
    assert {"center", "indent", "format", "join", "replace", "wordwrap", "batch", "slice", "tojson"} < {
        *refused.split()
    }
    assert {".ljust", ".zfill", ".expandtabs", ".join", ".format", ".translate", ".to_bytes"} < {*refused.split()}
    assert [text for text, line in zip(TOO_LARGE, lines, strict=True) if "16,777,216 characters" not in line] == []


@pytest.mark.parametrize(
    "text",
    [
        "{{ long|replace('needle', 'a much longer text than it was')|indent(8)|trim|length }}",
        "{{ long.replace('needle', '').split('</think>')[-1].strip()|length }} {{ [long, long]|join(', ')|length }}",
        "{{ '%s at %d, %5.2f' % ('a', 10**12, 1.5) }} {{ '%(a)s'|format(a=10**12) }} {{ 10**12 % 7 }} {{ 4 is even }}",
        "{{ '{{\"a\": {}}} {:>{w}}'.format(10**12, 'x', w=4) }} {{ '{a}'.format_map({'a': 1}) }} {{ '-' * 3 }}",
        "{% for a, b in {'x': 1}|items %}{{ ','.join([a, a]|map('upper')) }}{{ a.center(5, '*') }}{% endfor %}",
        "{{ range(5)|batch(2, 0)|list }} {{ range(5)|slice(2)|list }} {{ 'a b c'|wordwrap(3) }} {{ 2.55|round(1) }}",
        "{% set n = namespace(x=[]) %}{% set a, b = 1, 2 %}{% set n.x = n.x + [a + b] %}{{ n.x }}{{ 1 in (1, 2) }}",
        "{% macro m(a=[1]) %}{{ a }}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m() }}{{ m(1, 2, b=3) }}{{ no|join }}",
        "{% filter upper %}{{ [{'a': 2}, {'a': 1}]|sort(attribute='a')|map(attribute='a')|join('x') }}{% endfilter %}",
    ],
)
def test_ordinary_uses_render_as_in_jinja(text):
    long = "word " * 10**6 + "needle\n"
    expected = jinja2.sandbox.ImmutableSandboxedEnvironment().from_string(text).render(long=long)
    assert compile_template(text, {}, {}).render({STEPS: steps_for(1)}, long=long) == expected

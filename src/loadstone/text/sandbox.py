"""Runs chat templates, which are untrusted code, in transformers' Jinja dialect and within limits."""

import contextlib
import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from loadstone.errors import RequestError
from loadstone.text.faults import TemplateLimitError

MAX_TEMPLATE_CHARS = 200_000
MAX_OUTPUT_CHARS = 32_000_000
MAX_SECONDS = 5.0
_MAX_INTEGER_BITS = 4096
_TAKE_A_WIDTH = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson", "to_bytes"}
_HUGE_FORMAT_WIDTH = re.compile(r"[%:][^%:\s]{0,4}\d{8}")

_deadline: ContextVar[float] = ContextVar("deadline")


def render(template: str, variables: Mapping[str, Any]) -> str:
    with _guarded():
        return _compiled(template).render(variables)


def check(template: str) -> None:
    """Raises what `render` would raise for any chat."""
    with _guarded():
        _compiled(template)


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    _deadline.set(time.monotonic() + MAX_SECONDS)
    try:
        yield
    except RequestError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise RequestError(
            f"The chat template has a syntax error on line {error.lineno}: {str(error.message).rstrip('.')}. "
            "Correct it, or pass another with --chat-template (chat_template= in Python).",
            "chat_template",
        ) from None
    except Exception as error:  # A template can raise whatever Python can.
        raise RequestError(
            f"The chat template failed on these messages ({type(error).__name__}: {str(error)[:300]}). "
            "Check their roles and fields, or pass another template with --chat-template (chat_template= in Python).",
            "messages",
        ) from error


@functools.lru_cache(maxsize=16)
def _compiled(template: str) -> jinja2.Template:
    if len(template) > MAX_TEMPLATE_CHARS:
        _exceeded(f"is longer than {MAX_TEMPLATE_CHARS:,} characters")
    sandbox = _Sandbox()
    tree = _AddChecks().visit(sandbox.parse(template.removeprefix("\ufeff")))
    return sandbox.from_string(tree.set_environment(sandbox))


def _exceeded(what: str) -> NoReturn:
    raise TemplateLimitError(f"The chat template {what}. Shorten the chat, or use a simpler template.", "messages")


def _check(size: int = 0) -> None:
    if size > MAX_OUTPUT_CHARS:
        _exceeded(f"makes more than {MAX_OUTPUT_CHARS:,} characters")
    if time.monotonic() > _deadline.get():
        _exceeded(f"ran for more than {MAX_SECONDS:g} seconds")


def _check_call(name: str, arguments: Iterable[Any]) -> None:
    """Refuses in advance the calls that can make a huge value in one step."""
    values = list(arguments)
    sizes = [len(value) for value in values if isinstance(value, str | list | tuple)]
    if name in _TAKE_A_WIDTH:
        lines = sum(value.count("\n") for value in values if isinstance(value, str)) + 1
        _check(lines * max((value for value in values if isinstance(value, int)), default=0))
    elif name == "replace" and len(texts := [value for value in values if isinstance(value, str)]) == 3:
        _check(texts[0].count(texts[1]) * len(texts[2]))
    elif name == "join" and len(sizes) == 2:
        _check(sizes[0] * sizes[1])
    elif name == "format" and isinstance(values[0], str) and _HUGE_FORMAT_WIDTH.search(values[0]):
        _check(MAX_OUTPUT_CHARS + 1)


# Taking the context keeps Jinja from running these two, and what they wrap, while it compiles.
@jinja2.pass_context
def _checked_value(_context: Context, value: Any) -> Any:
    _check(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


@jinja2.pass_context
def _checked_items(_context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check()
        yield item


class _AddChecks(NodeTransformer):
    """Puts a check on each turn of a loop, and on each value that can be larger than what it was made from."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("checked_items", node.iter)
        elif isinstance(node, nodes.Add | nodes.Concat | nodes.Filter):
            return self._through("checked_value", node)
        return node

    @staticmethod
    def _through(check: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, check, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so.

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols])
        self.filters |= {"tojson": _to_json, "checked_value": _checked_value, "checked_items": _checked_items}
        for name in self.filters.keys() & {*_TAKE_A_WIDTH, "replace", "join", "format"}:
            self.filters[name] = _checked_filter(name, self.filters[name])
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        del self.globals["lipsum"]

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            size += len(piece)
            _check(size)
            kept.append(piece)
        return "".join(kept)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(owner, str | int):
            _check_call(function.__name__, [owner, *args, *kwargs.values()])
        _check()
        return _checked_value(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_call("format", [left])
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                _exceeded(f"makes a number of more than {_MAX_INTEGER_BITS} bits")
        else:
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    _check(len(repeated if isinstance(repeated, str) else repr(repeated)) * times)
        return _checked_value(context, super().call_binop(context, operator, left, right))


def _checked_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check_call(name, [*args, *kwargs.values()])
        return function(*args, **kwargs)

    return checked


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise RequestError(
        f"The model's chat template refuses these messages: {str(message)[:500].rstrip('.')}. Change them to suit it.",
        "messages",
    )


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)

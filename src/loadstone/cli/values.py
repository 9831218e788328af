"""Reads the values of flags. Their ranges are checked by the settings that they fill."""

import json
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

from loadstone.cli.text_input import clean_text, read_text
from loadstone.errors import RequestError

Item = TypeVar("Item")

YES, NO = ("true", "1", "yes", "y", "t", "on", "enabled"), ("false", "0", "no", "n", "f", "off", "disabled")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_SCALED = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgKMG]?)")


def whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise _needs("a whole number", text) from None


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise _needs("a number, such as 0.5", text) from None


def byte_count(text: str) -> int:
    return _scaled(text, "a number of bytes, such as 500M or 2G")


def token_count(text: str) -> int:
    return _scaled(text, "a number of tokens, such as 2048 or 2K")


def context_length(text: str) -> int:
    return -1 if text in ("auto", "-1") else _scaled(text, "a number of tokens, such as 4096, 4K or auto")


def yes_or_no(text: str) -> bool:
    if text.lower() not in YES + NO:
        raise _needs("true or false", text)
    return text.lower() in YES


def choice(**meanings: Any) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        if text not in meanings:
            raise _needs(" or ".join(meanings), text)
        return meanings[text]

    return read


def text_argument(text: str) -> str:
    try:
        return clean_text(text, "the text")
    except RequestError as error:
        raise _worded(error) from None


def comma_list(text: str) -> list[str]:
    return [item for part in text.split(",") if (item := part.strip())]


def list_or_word(text: str) -> list[str]:
    if not text.lstrip().startswith(("[", "{")) or text.startswith("[:"):  # [::1] is an address.
        return [text]
    value = json_or_text(text)
    if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise _needs("""plain words, or a JSON list inside single quotes, such as '["a", "b"]'""", text)
    return value


def chained(lists: Iterable[Iterable[Item]]) -> list[Item]:
    return [item for items in lists for item in items]


def adapters(text: str) -> list[tuple[str, str]]:
    """NAME=PATH, or vLLM's JSON object, or a list of those objects."""
    match json_or_text(text):
        case {"name": str(name), "path": str(path)}:
            return [(name, path)]
        case [*several] if all(isinstance(each, dict) for each in several):
            return chained(adapters(json.dumps(each)) for each in several)
    name, _, path = text.partition("=")
    if not (name and path) or name.startswith(("{", "[")):
        raise _needs("""NAME=PATH, or '{"name": "NAME", "path": "PATH"}'""", text)
    return [(name, path)]


def by_name(lists: Iterable[Iterable[tuple[str, str]]]) -> dict[str, str]:
    named: dict[str, str] = {}
    for name, path in chained(lists):
        if named.setdefault(name, path) != path:
            raise ArgumentTypeError(f"two adapters are named {name!r:.120}. Rename one")
    return named


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json_or_text(text), dict):
        raise _needs("""a JSON object inside single quotes, such as '{"name": 1}'""", text)
    return value


def chat_template(text: str) -> str:
    """Checked here, since a server would otherwise start and then refuse every chat."""
    from loadstone.text.template import check_template, has_jinja_tags  # Slow to import, and --help needs neither.

    try:
        template = text if has_jinja_tags(text) else file_text(text, "Jinja text or a file")
        if isinstance(json_or_text(template), dict):
            raise ArgumentTypeError("needs Jinja, but got JSON. Take the template out, as with jq -r .chat_template")
        check_template(template)
    except RequestError as error:
        raise _worded(error) from None
    return template


def file_text(name: str, expected: str = "a file") -> str:
    try:
        with Path(os.path.expanduser(name)).open("rb") as file:  # noqa: PTH111 (Path's raises for an unknown user.)
            return read_text(file, "the file")
    except OSError as error:
        raise _needs(f"{expected} that can be read ({error.strerror})", name) from None
    except RequestError as error:
        raise _worded(error) from None
    except ValueError:  # A zero byte, which a YAML file can hold.
        raise _needs(expected, name) from None


def _worded(error: RequestError) -> ArgumentTypeError:
    return ArgumentTypeError(str(error).removesuffix("."))


def _scaled(text: str, expected: str) -> int:
    if not (match := _SCALED.fullmatch(text)) or ("." in text and not match[2]):
        raise _needs(expected, text)
    return int(Fraction(match[1]) * _MULTIPLES[match[2]])


def _needs(expected: str, text: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"needs {expected}, but got {text!r:.120}")

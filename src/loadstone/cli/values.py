"""Reads the values of flags. Their ranges are checked by the settings that they fill."""

import json
import re
from argparse import ArgumentTypeError
from fractions import Fraction
from pathlib import Path
from typing import Any

from loadstone.cli.text_input import read_text
from loadstone.errors import RequestError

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


def context_length(text: str) -> int:
    return -1 if text in ("auto", "-1") else _scaled(text, "a number of tokens, such as 4096, 4K or auto")


def json_object(text: str) -> dict[str, Any]:
    expected = """a JSON object inside single quotes, such as '{"name": 1}'"""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        raise _needs(expected, text) from None
    if not isinstance(value, dict):
        raise _needs(expected, text)
    return value


def chat_template(text: str) -> str:
    if "{{" in text or "{%" in text:
        return text
    try:
        with Path(text).expanduser().open("rb") as file:
            return read_text(file, "the file")
    except RequestError as error:
        raise ArgumentTypeError(str(error).removesuffix(".")) from None
    except OSError as error:
        raise _needs(f"Jinja text or a file that can be read ({error.strerror})", text) from None


def _scaled(text: str, expected: str) -> int:
    if not (match := _SCALED.fullmatch(text)) or ("." in text and not match[2]):
        raise _needs(expected, text)
    return int(Fraction(match[1]) * _MULTIPLES[match[2]])


def _needs(expected: str, text: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"needs {expected}, but got {text!r:.120}")

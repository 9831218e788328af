"""llama.cpp's GBNF as llguidance's Lark.

GBNF has no lexer, while a Lark terminal takes all the text that it can. So that the language stays the same, a grammar
without recursion becomes a single terminal, and in any other each terminal is one character.
"""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple, NoReturn

from loadstone.engine.grammar.faults import refusal

_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#[^\n]*) | (?P<head>[\w-]+(?=[ \t]*::=))[ \t]*::= | (?P<name>[\w-]+)
    | (?P<string>"(?:[^"\\]|\\.)*+") | (?P<set>\[(?:[^\]\\]|\\.)*+\]|\.) | (?P<token>!?<[^>\s]+>)
    | (?P<repeat>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\}) | (?P<mark>[()|]) | (?P<other>.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {char: char for char in '\\"[]-'}


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


def is_gbnf(text: str) -> bool:
    return re.search(r"^[ \t]*[\w-]+[ \t]*::=", text, re.MULTILINE) is not None


def lark_from_gbnf(text: str) -> str:
    rules = _rules(text)
    if "root" not in rules:
        raise refusal("The GBNF grammar has no rule `root`. Give that name to the rule for the whole answer.")
    uses = _reached_from_root(rules)
    is_regular = not _has_cycle(uses) and not any(each.kind == "token" for name in uses for each in rules[name])
    names = {name: f"{'R' if is_regular else 'r'}{number}" for number, name in enumerate(uses)}
    lines = (f"{names[name]}: {' '.join(_body(rules[name], names, is_regular))}" for name in uses)
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(text: str) -> dict[str, list[_Token]]:
    rules: dict[str, list[_Token]] = {}
    body, line = None, 1
    for found in _TOKEN.finditer(text):
        token = _Token(found.lastgroup or "", found[found.lastgroup or 0], line)
        line += found[0].count("\n")
        if token.kind == "head":
            body = rules[token.text] = []
        elif token.kind == "other" or (body is None and token.kind != "blank"):
            _refuse(token, "was not expected, or is never closed")
        elif body is not None and token.kind != "blank":
            body.append(token)
    return rules


def _reached_from_root(rules: dict[str, list[_Token]]) -> dict[str, set[str]]:
    uses: dict[str, set[str]] = {}
    pending = ["root"]
    while pending:
        if (name := pending.pop()) not in uses:
            named = [token for token in rules[name] if token.kind == "name"]
            for token in named:
                if token.text not in rules:
                    _refuse(token, "is not the name of a rule")
            uses[name] = {token.text for token in named}
            pending += sorted(uses[name])
    return uses


def _has_cycle(uses: dict[str, set[str]]) -> bool:
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False


def _body(tokens: list[_Token], names: dict[str, str], is_regular: bool) -> list[str]:
    parts: list[str] = []
    opened: list[tuple[_Token, int]] = []
    item: int | None = None  # Where the last item begins in `parts`, unless this alternative is still empty.
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.kind == "repeat":
            if item is None:
                _refuse(token, "has nothing before it to repeat")
            if before and before.kind == "repeat":
                parts[item], parts[-1] = f"({parts[item]}", f"{parts[-1]})"
            parts[-1] += "".join(token.text.split())
        elif token.text == "(":
            opened.append((token, len(parts)))
            parts.append("(")
            item = None
        elif token.kind == "mark":
            if token.text == ")" and not opened:
                _refuse(token, "closes nothing")
            parts.append(token.text if item is not None else f'"" {token.text}')
            item = opened.pop()[1] if token.text == ")" else None
        else:
            item = len(parts)
            parts.append(names[token.text] if token.kind == "name" else _atom(token, is_regular))
    if opened:
        _refuse(opened[-1][0], "is never closed")
    return parts if item is not None else [*parts, '""']


def _atom(token: _Token, is_regular: bool) -> str:
    if token.kind == "token":
        if token.text.startswith("!") and not token.text.startswith("!<["):
            _refuse(token, "must name the token by its id, as in !<[1000]>")
        return token.text.replace("!<[", "<[^")
    if token.kind == "set":
        return f"/{_set(token)}/"
    chars = [_escaped(char) for char, _ in _characters(token, token.text[1:-1])]
    if not chars:
        return '""'
    return f"/{''.join(chars)}/" if is_regular else f"({' '.join(f'/{char}/' for char in chars)})"


def _set(token: _Token) -> str:
    if token.text in (".", "[^]"):
        return "(?s:.)"
    inside = token.text[1:-1]
    chars, members = list(_characters(token, inside.removeprefix("^")))[::-1], []
    while chars:
        members.append(_escaped(chars.pop()[0]))
        if len(chars) > 1 and chars[-1] == ("-", False):
            chars.pop()
            members.append(f"-{_escaped(chars.pop()[0])}")
    if not members:
        _refuse(token, "matches nothing")
    return f"[{'^' * inside.startswith('^')}{''.join(members)}]"


def _characters(token: _Token, text: str) -> Iterator[tuple[str, bool]]:
    """Each with whether it was escaped."""
    for written in _CHARACTER.findall(text):
        if len(written) == 1:
            yield written, False
        elif len(written) == 2 and written[1] in _ESCAPES:
            yield _ESCAPES[written[1]], True
        elif len(written) > 2 and (code := int(written[2:], 16)) <= 0x10FFFF:
            yield chr(code), True
        else:
            _refuse(token, f"has the unknown escape {written}")


def _escaped(char: str) -> str:
    return char if char.isalnum() else f"\\x{{{ord(char):X}}}"


def _refuse(token: _Token, fault: str) -> NoReturn:
    raise refusal(f"Line {token.line} of the GBNF grammar: {token.text!r:.60} {fault}. Correct it.")

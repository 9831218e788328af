"""The one parser that reads commands. It goes on past a fault, so that all of a line's are reported together."""

import difflib
import os
import re
from argparse import ArgumentTypeError
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from loadstone.checkpoint import printable
from loadstone.cli.command import Command, Flag
from loadstone.cli.console import write_out
from loadstone.cli.line import Line
from loadstone.cli.usage import help_text
from loadstone.cli.values import NO, YES, json_object, json_or_text, yes_or_no

_FLAG_WORD = re.compile(r"(?P<name>--?[A-Za-z][\w.-]*\+?)(=(?P<value>.*))?", re.DOTALL)
_MOST_DOTS = 32


def parse(command: Command, words: Sequence[str]) -> dict[str, Any]:
    """Only what was given, so that every default stays with the settings object that owns it."""
    line = read_line(command, words, os.environ)
    line.require_no_faults()
    return line.given


def read_line(command: Command, words: Sequence[str], environment: Mapping[str, str]) -> Line:
    """The words come before a --config file, and that before the environment."""
    typed, filed, line = _Reader(command), _Reader(command), _Reader(command)
    typed.read_words(words)
    if path := typed.given.pop("config", None):
        filed.read_file(path)
    line.read_variables(environment)
    for layer in (filed, typed):
        line.overlay(layer)
    line.judge()
    return line


class _Reader(Line):
    """Reads one source of flags."""

    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self._repeated: dict[str, list[Any]] = {}

    def read_words(self, words: Sequence[str]) -> None:
        rest = deque(words)
        operands: list[str] = []
        while rest:
            if (word := rest.popleft()) == "--":
                operands += rest
                break
            if match := _FLAG_WORD.fullmatch(word):
                self._read_flag(match["name"], match["value"], rest)
            else:
                operands.append(word)
        self._take_operands(operands)

    def read_variables(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        for variable, name in self.command.variables.items():
            if value := environment.get(variable, "").strip():
                self._take(*self.command.spellings[name], variable, [value])
        if prefix := self.command.variable_prefix:
            for variable in sorted(environment.keys() - self.command.variables.keys()):
                if variable.startswith(prefix) and environment[variable].strip():
                    self.without_effect(printable(variable), "Loadstone knows no such variable")

    def read_file(self, path: str) -> None:
        from loadstone.cli.config_file import entries_of  # Few lines need YAML.

        try:
            entries = entries_of(path)
        except ArgumentTypeError as error:
            self.faults.append(f"--config: {error}.")
            self.is_whole = False
            return
        for spelled, values in entries.items():
            name, keys = self._split(f"--{spelled.removeprefix('--')}")
            source = f"{printable(spelled)} in {printable(path)}"
            if name == "--config":
                self.faults.append(f"{source}: one file cannot name another. Put their entries together.")
            elif name not in self.command.spellings:
                self.faults.append(f"There is no flag for {source}. {self._fix(name)}")
                self.is_whole = False
            else:
                self._take(*self.command.spellings[name], source, values, keys)

    def _read_flag(self, spelled: str, value: str | None, rest: deque[str]) -> None:
        name, keys = self._split(spelled)
        if name in ("-h", "--help"):
            write_out(help_text(self.command, everything=value is not None))
            raise SystemExit(0)
        if name not in self.command.spellings:
            self.faults.append(f"There is no flag {printable(name)}. {self._fix(name)}")
            if value is None:
                _values_from(rest, many=True)
            self.is_whole = False
            return
        flag, on = self.command.spellings[name]
        takes_words = flag.metavar is not None
        if flag.bare and flag.verdict:  # Its value is a yes or a no, so MODEL may follow it.
            takes_words = bool(rest) and rest[0].lower() in (*YES, *NO, "auto")
        if flag.secret and value is None and rest and self._is_no_flag(rest[0]):
            value = rest.popleft()  # It may start with a dash.
        values = [value] if value is not None else _values_from(rest, flag.many) if takes_words else []
        self._take(flag, on, name, values, keys)

    def _is_no_flag(self, word: str) -> bool:
        return word != "--" and self._split(word.partition("=")[0])[0] not in (*self.command.spellings, "-h", "--help")

    def _split(self, spelled: str) -> tuple[str, list[str]]:
        """A flag's exact name, and the keys that follow it after dots."""
        name, *keys = [spelled] if spelled in self.command.spellings else spelled.split(".")
        name = name.replace("_", "-")
        if self.command.abbreviations and name.startswith("--") and name not in self.command.spellings:
            meant = self._completions(name)
            name = meant[0] if len(meant) == 1 else name
        return name, keys

    def _take(self, flag: Flag, on: bool, source: str, values: list[str], keys: Sequence[str] = ()) -> None:
        self.origins[flag.key] = flag, source
        try:
            if (value := self._value(flag, on, values, keys)) is not None:
                self.given[flag.key] = value
        except ArgumentTypeError as error:
            self.faults.append(f"{source}: {printable(error, limit=400)}.")

    def _value(self, flag: Flag, on: bool, values: list[str], keys: Sequence[str]) -> Any:
        if keys and not (flag.metavar and (flag.verdict or flag.read is json_object)):
            raise ArgumentTypeError("takes no JSON object, so no key can follow it after a dot")
        if not values:
            if flag.metavar and not flag.bare:
                raise ArgumentTypeError(f"expected one argument, {flag.metavar}")
            return on
        if len(values) > 1 and not (flag.many or flag.repeats):
            raise ArgumentTypeError(f"takes one value, but got {len(values)}")
        if flag.metavar is None:
            return on == yes_or_no(values[0])
        if keys:
            return values[0] if flag.verdict else _with_key(self.given.get(flag.key, {}), keys, values[0])
        if not (flag.many or flag.secret) and values[0] in self.command.blanks:
            return None
        read = list(map(flag.read, values))
        if flag.repeats:
            read = self._repeated[flag.key] = [*self._repeated.get(flag.key, []), *read]
        return flag.join(read) if flag.many or flag.repeats else read[0]

    def _take_operands(self, words: list[str]) -> None:
        operands = self.command.operands
        for index, operand in enumerate(operands):
            count = max(len(words) - len(operands[index + 1 :]), 1) if operand.many else 1
            taken, words = words[:count], words[count:]
            if not taken:
                if operand.required and self.is_whole:
                    self.faults.append(f"This is required: {operand.usage}, {operand.help}.")
            elif self.given.get(operand.key, taken[0]) != taken[0]:
                self.faults.append(f"{operand.key.upper()} is given twice, also as a flag. Keep one.")
            else:
                self.given[operand.key] = taken if operand.many else taken[0]
        if words:
            has_secret = any(flag.secret for flag, _ in self.origins.values())
            shown = "some of these words" if has_secret else printable(" ".join(words))
            self.faults.append(f"No flag takes {shown}. Put quotes around text that has spaces.")

    def _completions(self, name: str) -> list[str]:
        return sorted(each for each in self.command.spellings if each.startswith(name))

    def _fix(self, name: str) -> str:
        known = [*self.command.spellings, "--help"]
        near = self._completions(name) or difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        if near and name.startswith("--"):
            return f"Did you mean {' or '.join(near[:3])}?"
        return f"See loadstone {self.command.name} --help."


def _values_from(rest: deque[str], many: bool) -> list[str]:
    values: list[str] = []
    while rest and rest[0] != "--" and not _FLAG_WORD.fullmatch(rest[0]) and (many or not values):
        values.append(rest.popleft())
    return values


def _with_key(whole: dict[str, Any], keys: Sequence[str], text: str) -> dict[str, Any]:
    """vLLM's --flag.a.b VALUE, and --flag.a+ X,Y, which adds to a list."""
    if len(keys) > _MOST_DOTS:
        raise ArgumentTypeError(f"takes at most {_MOST_DOTS} keys after dots")
    key, *inner = keys
    held = whole.get(key.removesuffix("+"))
    if inner:
        return whole | {key: _with_key(held if isinstance(held, dict) else {}, inner, text)}
    if key.endswith("+"):
        return whole | {key.removesuffix("+"): [*(held if isinstance(held, list) else []), *text.split(",")]}
    return whole | {key: json_or_text(text)}

"""Finds out what a chat template does with tools, by rendering a chat that has some and reading the result."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loadstone.errors import RequestError
from loadstone.text.answer import AnswerParser
from loadstone.text.calls.body import words_of
from loadstone.text.calls.formats import FORMATS, HERMES, PHI4_MINI, CallFormat
from loadstone.text.calls.reading import Calling
from loadstone.text.calls.tool import Tool
from loadstone.text.calls.values import json_text, json_value
from loadstone.text.messages import Message
from loadstone.text.parts import CallArguments, CallStart
from loadstone.text.reasoning import AUTOMATIC
from loadstone.text.template import render_chat
from loadstone.text.vocabulary import Vocabulary

# Digits come through every filter that a template may apply.
_NAME, _ANSWER, _RESULT = "probe_4061", "5082731946113", "8250194637702"
_CITY = "Tromso"
_ARGUMENTS = {"city": _CITY, "days": 3}
_PROPERTIES = {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "When"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Tells the weather", "parameters": _SCHEMA}}]
_QUESTION = {"role": "user", "content": "Hi"}
_ALL = tuple(dict.fromkeys(each for formats in FORMATS.values() for each in formats))


@dataclass(frozen=True)
class ToolForm:
    format: CallFormat
    shows_tools: bool = False
    shows_calls: bool = False
    """Whether the template writes earlier calls and their results."""
    tools_in_system: bool = False
    """Whether it takes the tools as a key of the system message."""
    one_call_a_turn: bool = False
    arguments_as_text: bool = False
    results_in_turn: bool = False
    """Whether it takes results as a key of the turn that made the calls, as Gemma 4's first template does."""
    no_content: str | None = ""
    """What stands for the text of a turn that only calls."""


def tool_form_of(template: str, vocabulary: Vocabulary, parser: str) -> ToolForm:
    def lacks_tokens(format: CallFormat) -> int:
        return sum(vocabulary.encoder.token_to_id(word) is None for word in words_of(format.markers))

    named = tuple(sorted(FORMATS.get(parser, ()), key=lacks_tokens))
    return _probed(template, tuple(vocabulary.named_tokens.items()), named, parser)


@functools.lru_cache(maxsize=16)
def _probed(
    template: str, variables: tuple[tuple[str, str], ...], named: tuple[CallFormat, ...], parser: str
) -> ToolForm:
    probes = [
        _Probe(template, dict(variables), as_text, content) for content in ("", None) for as_text in (False, True)
    ]
    probe = next((each for each in probes if each.format_among(_ALL)), probes[0])
    written, offer = probe.format_among(named) or probe.format_among(_ALL), probe.rendered([_QUESTION], _TOOLS)
    system = {"role": "system", "content": "", "tools": _NAME}
    in_system = _NAME not in offer and _NAME in probe.rendered([system, _QUESTION], None)
    # Some templates tell the model how to call, and leave its earlier calls to the client.
    only_tells = _NAME in offer and _CITY not in probe.written([_QUESTION], 1)
    told = (each for each in (*named, *_ALL) if only_tells and not each.is_bare and _has_all(offer, each.opening))
    own = written or next(told, PHI4_MINI if in_system else None)
    format = own if own and (not named or own in named) else next(iter(named), HERMES)
    # The template's own words would ask for calls that cannot be read, unless the user knows better or reads them.
    is_followed = own == format or (own is None and parser not in AUTOMATIC)

    first_round = [_QUESTION, probe.turn(1), {"role": "tool", "content": _RESULT, "tool_call_id": _call_id(0)}]
    second_call = probe.written(first_round, 1)
    repeats_calls = _reads(format, second_call) if written and parser != "none" else _CITY in second_call
    return ToolForm(
        format,
        shows_tools=is_followed and _NAME in offer,
        shows_calls=is_followed and repeats_calls and _RESULT in probe.rendered(first_round, _TOOLS),
        tools_in_system=in_system and format in FORMATS["phi4_mini_json"],
        one_call_a_turn=probe.written([_QUESTION], 2).count(_CITY) < 2,
        arguments_as_text=probe.as_text,
        results_in_turn="tool_responses" in template and "tool_call_id" not in template,
        no_content=probe.content,
    )


@dataclass(frozen=True)
class _Probe:
    template: str
    variables: Mapping[str, str]
    as_text: bool
    content: str | None

    def format_among(self, formats: Iterable[CallFormat]) -> CallFormat | None:
        text = self.written([_QUESTION], 1)

        def likeness(format: CallFormat) -> int:
            """Formats that differ only in spaces read each other's calls."""
            return _common_length(format.write([(_NAME, _ARGUMENTS)]), text[max(0, text.find(format.trigger)) :])

        return max((each for each in formats if _reads(each, text)), key=likeness, default=None)

    def written(self, chat: Sequence[Message], calls: int) -> str:
        """What stands in the place of an answer, if the next turn makes calls."""
        plain = self.rendered([*chat, {"role": "assistant", "content": _ANSWER}], _TOOLS)
        calling = self.rendered([*chat, self.turn(calls)], _TOOLS)
        return calling[_common_length(plain, calling) :]

    def turn(self, calls: int) -> Message:
        function = {"name": _NAME, "arguments": json_text(_ARGUMENTS) if self.as_text else _ARGUMENTS}
        made = [{"id": _call_id(index), "type": "function", "function": function} for index in range(calls)]
        return {"role": "assistant", "content": self.content, "tool_calls": made}

    def rendered(self, chat: Sequence[Message], tools: object) -> str:
        options: dict[str, Any] = {"add_generation_prompt": False, "continue_final_message": False}
        try:
            return render_chat(self.template, chat, tools=tools, variables=self.variables, **options)
        except RequestError:
            return ""


def _reads(format: CallFormat, text: str) -> bool:
    parser = AnswerParser(None, Calling(format, {_NAME: Tool(_NAME, _SCHEMA)}))
    parts = parser.push(text, last=True)
    names = [part.name for part in parts if isinstance(part, CallStart)]
    given = (json_value(part.text) for part in parts if isinstance(part, CallArguments))
    return parser.made_calls and names == [_NAME] and all(each == _ARGUMENTS for each in given)


def _common_length(one: str, other: str) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))


def _has_all(text: str, literal: str) -> bool:
    return all(word in text for word in words_of(literal) if word != "[")


def _call_id(index: int) -> str:
    return f"call{index:05}"

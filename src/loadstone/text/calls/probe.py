"""Finds out what a chat template does with tools, by rendering a chat that has some and reading the result."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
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
from loadstone.text.template import render_chat
from loadstone.text.vocabulary import Vocabulary

# Digits come through every filter that a template may apply.
_NAME, _ANSWER, _RESULT, _PURPOSE = "probe_4061", "5082731946113", "8250194637702", "3917460582214"
_CITY = "Tromso"
_ARGUMENTS = {"city": _CITY, "days": 3}
_PROPERTIES = {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "When"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": _PURPOSE, "parameters": _SCHEMA}}]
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


def tool_form_of(template: str, vocabulary: Vocabulary, parser: str) -> ToolForm:
    def lacks_tokens(format: CallFormat) -> int:
        return sum(vocabulary.encoder.token_to_id(word) is None for word in words_of(format.markers))

    named = tuple(sorted(FORMATS.get(parser, ()), key=lacks_tokens))
    return _probed(template, tuple(vocabulary.named_tokens.items()), named)


@functools.lru_cache(maxsize=16)
def _probed(template: str, variables: tuple[tuple[str, str], ...], named: tuple[CallFormat, ...]) -> ToolForm:
    probe = _Probe(template, dict(variables), as_text=False)
    if not probe.format_among(_ALL) and (as_text := replace(probe, as_text=True)).format_among(_ALL):
        probe = as_text
    written = probe.format_among((*named, *_ALL))
    offer = probe.rendered([_QUESTION], _TOOLS)
    in_system = _PURPOSE in probe.rendered([{"role": "system", "content": "", "tools": _PURPOSE}, _QUESTION], None)
    # Some templates tell the model how to call, and leave its earlier calls to the client.
    told = [each for each in (*named, *_ALL) if not each.is_bare and each.trigger in offer and _PURPOSE in offer]
    known = written or next(iter(told), PHI4_MINI if in_system else None)
    format = known if known and (not named or known in named) else next(iter(named), HERMES)

    first_round = [_QUESTION, probe.turn(1), {"role": "tool", "content": _RESULT, "tool_call_id": _call_id(0)}]
    if written:
        shows_calls = written == format and _reads(format, probe.written(first_round, 1))
    else:
        shows_calls = bool(named) and _CITY in probe.written([_QUESTION], 1)
    return ToolForm(
        format,
        # A template's own words would ask for calls that cannot be read.
        shows_tools=_PURPOSE in offer and (known == format or (known is None and bool(named))),
        shows_calls=shows_calls and _RESULT in probe.rendered(first_round, _TOOLS),
        tools_in_system=in_system and _PURPOSE not in offer and format in FORMATS["phi4_mini_json"],
        one_call_a_turn=probe.written([_QUESTION], 2).count(_CITY) < 2,
        arguments_as_text=probe.as_text,
    )


@dataclass(frozen=True)
class _Probe:
    template: str
    variables: Mapping[str, str]
    as_text: bool

    def format_among(self, formats: Iterable[CallFormat]) -> CallFormat | None:
        text = self.written([_QUESTION], 1)
        return next((each for each in formats if _reads(each, text)), None)

    def written(self, chat: Sequence[Message], calls: int) -> str:
        """What stands in the place of an answer, if the next turn makes calls."""
        plain = self.rendered([*chat, {"role": "assistant", "content": _ANSWER}], _TOOLS)
        calling = self.rendered([*chat, self.turn(calls)], _TOOLS)
        return calling[len(os.path.commonprefix([plain, calling])) :]

    def turn(self, calls: int) -> Message:
        function = {"name": _NAME, "arguments": json_text(_ARGUMENTS) if self.as_text else _ARGUMENTS}
        made = [{"id": _call_id(index), "type": "function", "function": function} for index in range(calls)]
        return {"role": "assistant", "content": "", "tool_calls": made}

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


def _call_id(index: int) -> str:
    return f"call{index:05}"

"""Fits a chat's tools, calls and results to its template, and writes as text those for which it has no place."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from loadstone.text.calls.formats import CallFormat
from loadstone.text.calls.probe import ToolForm
from loadstone.text.calls.reading import SHORT_ID_CHARS
from loadstone.text.calls.values import json_text
from loadstone.text.messages import Message
from loadstone.text.roles import SYSTEM_ROLES, joined_turns, with_one_opening

Tools = Sequence[Mapping[str, Any]]

_OFFER = """\
You can call functions. Each line between these tags describes one, with the JSON schema of its arguments:
<tools>
{functions}
</tools>

To call a function, answer in this form:
{example}
Its result then comes in <tool_response> tags. If you need no function, just answer."""


def with_tools(messages: Sequence[Message], tools: Tools | None, form: ToolForm) -> tuple[list[Message], Tools | None]:
    """The messages and the tools to give to the template."""
    messages = with_one_opening(messages)
    fitted = _fitted(messages, form) if form.shows_calls else _as_text(messages, form.format)
    if not tools or form.shows_tools:
        return fitted, tools
    if fitted[0]["role"] not in SYSTEM_ROLES:
        fitted.insert(0, {"role": "system", "content": ""})
    functions, system = [tool.get("function", tool) for tool in tools], fitted[0]["content"]
    if form.tools_in_system:
        fitted[0] = {**fitted[0], "tools": json_text(functions)}
    else:
        example = form.format.write([("function_name", {"argument_name": "value"})])
        offer = _OFFER.format(functions="\n".join(map(json_text, functions)), example=example)
        fitted[0] = {**fitted[0], "content": f"{system}\n\n{offer}" if system else offer}
    return fitted, None


def _fitted(messages: Sequence[Message], form: ToolForm) -> list[Message]:
    def fitted_id(given: object) -> object:
        is_fine = not form.format.short_ids or re.fullmatch(f"[a-zA-Z0-9]{{{SHORT_ID_CHARS}}}", str(given))
        return given if is_fine else hashlib.sha256(ascii(given).encode()).hexdigest()[:SHORT_ID_CHARS]

    def fitted_call(call: Message) -> Message:
        function = call["function"]
        if form.arguments_as_text:
            function = {**function, "arguments": json_text(function["arguments"])}
        return {"type": "function", **call, "id": fitted_id(call.get("id", "")), "function": function}

    def fitted(message: Message) -> Message:
        if message["role"] == "tool":
            return {**message, "tool_call_id": fitted_id(message.get("tool_call_id", ""))}
        calls = list(map(fitted_call, message.get("tool_calls", ())))
        return {**message, "content": message["content"] or form.no_content, "tool_calls": calls} if calls else message

    turns = list(map(fitted, _one_call_a_turn(messages) if form.one_call_a_turn else messages))
    return list(_results_in_turns(turns)) if form.results_in_turn else turns


def _results_in_turns(messages: Sequence[Message]) -> Iterator[Message]:
    for turn, results in _with_results(messages):
        pairs = list(zip(turn.get("tool_calls", ()), results, strict=False))
        responses = [{"name": call["function"].get("name"), "response": result["content"]} for call, result in pairs]
        yield {**turn, "tool_responses": responses} if responses else turn
        yield from results[len(pairs) :]


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    for turn, results in _with_results(messages):
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield from (turn, *results)
            continue
        for index, (call, result) in enumerate(itertools.zip_longest(calls, results)):
            if call:
                yield {**({"role": turn["role"], "content": ""} if index else turn), "tool_calls": [call]}
            if result:
                yield result


def _as_text(messages: Sequence[Message], format: CallFormat) -> list[Message]:
    if not has_calls(messages):
        return list(messages)

    def as_text(message: Message) -> Message:
        if message["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if "tool_calls" not in message:
            return message
        functions = (call["function"] for call in message["tool_calls"])
        calls = format.write((str(each.get("name")), _as_object(each["arguments"])) for each in functions)
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**rest, "content": f"{message['content']}\n{calls}" if message["content"] else calls}

    return joined_turns(as_text(each) for turn, results in _with_results(messages) for each in (turn, *results))


def has_calls(messages: Sequence[Message]) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def _with_results(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message with the results that follow it, in the order of its calls, since only that pairs them in text."""
    starts = [index for index, message in enumerate(messages) if not index or message["role"] != "tool"]
    for start, end in itertools.pairwise([*starts, len(messages)]):
        order = {str(call.get("id")): index for index, call in enumerate(messages[start].get("tool_calls", ()))}
        results = messages[start + 1 : end]
        yield messages[start], sorted(results, key=lambda each: order.get(str(each.get("tool_call_id")), len(order)))


def _as_object(arguments: object) -> Mapping[str, Any]:
    return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}

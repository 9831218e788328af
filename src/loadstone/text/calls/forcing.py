"""Grammars that hold a model to calls of certain tools, in its own format."""

from collections.abc import Sequence

from loadstone.text.calls.formats import CallFormat
from loadstone.text.calls.rules import ANY_TEXT, Rules, quoted
from loadstone.text.calls.tool import Tool


def only_calls(rules: Rules, format: CallFormat, tools: Sequence[Tool], several: bool) -> str:
    calls = _calls(rules, format, tools, several, format.opening)
    if not format.lead:
        return calls
    trail = f"({rules.fixed(format.trail)})?" if format.trail else ""
    return rules.add(f"({rules.fixed(format.lead)})? {calls} {trail}")


def text_or_calls(rules: Rules, format: CallFormat, tools: Sequence[Tool], several: bool) -> str:
    """Any text, but what starts as a call is a right one."""
    trigger = format.trigger
    free = f"({ANY_TEXT} & ~({ANY_TEXT} {quoted(trigger)} {ANY_TEXT}))" if trigger else ANY_TEXT
    if format.is_bare:
        opener = quoted(format.write([("", {})])[0])
        text = rules.terminal(rf"{free} & /(?s:.+)/ & ~(/\s*/ {opener} {ANY_TEXT})")
        return rules.add(f"{text} | {only_calls(rules, format, tools, several)}")
    text = rules.terminal(f"{free} & /(?s:.+)/")
    head = f"{text}? {rules.fixed(trigger)}" if trigger in rules.tokens else rules.text_before(trigger)
    rest = _calls(rules, format, tools, several, format.opening.removeprefix(trigger))
    return rules.add(f"{text}? | {head} {rest}")


def _calls(rules: Rules, format: CallFormat, tools: Sequence[Tool], several: bool, opening: str) -> str:
    bodies = rules.add(" | ".join(format.body.rule(rules, tool) for tool in tools))
    call = rules.add(f"{bodies} {rules.fixed(format.close)}")
    more = f"({rules.fixed(format.between + format.open)} {call})*" if several else ""
    # A model that begins a line of text must be able to stop there, or it is driven into one call after another.
    last = r"/\n{1,2}/?" if several and not format.end else rules.fixed(format.end)
    return rules.add(f"{rules.fixed(opening)} {call} {more} {last}")

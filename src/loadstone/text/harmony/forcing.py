"""Grammars for the messages of an answer in Harmony."""

from collections.abc import Sequence

from loadstone.text.calls.rules import Rules
from loadstone.text.calls.tool import Tool
from loadstone.text.harmony.channels import CHANNEL, CONSTRAIN, END, MESSAGE, OWN_TURN, Channels

_TEXT = "/(?s:.+)/?"
_NEXT = END + OWN_TURN


def before_content(rules: Rules, channels: Channels) -> str:
    """An expression for all that comes before the text of the final message."""
    if channels.begun.endswith(MESSAGE) and not _is_thinking(channels):
        return ""
    return f"{_reasoning(rules, channels)} {_final_header(rules)}"


def calls_rule(rules: Rules, channels: Channels, tools: Sequence[Tool], or_text: bool) -> str:
    """An expression for a whole answer. It has one call at most, since the token that closes a call ends the answer."""
    calls = rules.add(" | ".join(_call(rules, tool) for tool in tools))
    if not or_text:
        return f"{_reasoning(rules, channels)} {calls}"
    if channels.begun.endswith(MESSAGE) and not _is_thinking(channels):
        return _TEXT
    aside = _asides(rules, "analysis", "commentary")
    return f"{_to_header(rules, channels)} {aside} ({calls} | {_final_header(rules)} {_TEXT})"


def _is_thinking(channels: Channels) -> bool:
    return f"{CHANNEL}analysis" in channels.begun


def _to_header(rules: Rules, channels: Channels) -> str:
    """From the end of the prompt to the place after the author's name in a new header."""
    if channels.begun.endswith(MESSAGE):
        return f"{_TEXT if _is_thinking(channels) else ''} {rules.fixed(_NEXT)}"
    return "" if channels.begun else rules.fixed(OWN_TURN)


def _reasoning(rules: Rules, channels: Channels) -> str:
    return f"{_to_header(rules, channels)} {_asides(rules, 'analysis') if channels.thinks else ''}"


def _asides(rules: Rules, *names: str) -> str:
    headers = " | ".join(rules.fixed(CHANNEL + name + MESSAGE) for name in names)
    return f"(({headers}) {_TEXT} {rules.fixed(_NEXT)})*"


def _final_header(rules: Rules) -> str:
    return f"{rules.fixed(f'{CHANNEL}final')} {_header_end(rules)}"


def _call(rules: Rules, tool: Tool) -> str:
    """The model was trained with the recipient on either side of the channel."""
    channel, recipient = f"{CHANNEL}commentary", f" to=functions.{tool.name}"
    header = f"({rules.fixed(channel + recipient)} | {rules.fixed(recipient + channel)})"
    return f"{header} {_header_end(rules)} {rules.arguments(tool, may_be_tight=True)}"


def _header_end(rules: Rules) -> str:
    types = " | ".join(map(rules.fixed, (" json", f" {CONSTRAIN}json", f"{CONSTRAIN}json")))
    return f"({types})? {rules.fixed(MESSAGE)}"

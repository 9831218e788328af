"""Checks the names of parsers when a server starts."""

from loadstone.errors import SettingsError
from loadstone.text.calls.formats import TOOL_CALL_PARSERS
from loadstone.text.reasoning import REASONING_PARSERS


def check_parsers(*, tool_call_parser: str = "auto", reasoning_parser: str = "auto") -> None:
    given = {
        "--tool-call-parser": (tool_call_parser, TOOL_CALL_PARSERS),
        "--reasoning-parser": (reasoning_parser, REASONING_PARSERS),
    }
    faults = [
        f"{flag} is {name!r:.80}, a format that Loadstone does not read. Leave it out, and the chat template decides; "
        f"or give one of: {', '.join(known)}."
        for flag, (name, known) in given.items()
        if name not in known
    ]
    if faults:
        raise SettingsError("\n".join(faults))

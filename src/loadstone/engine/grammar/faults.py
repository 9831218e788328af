"""What a constraint may ask for, and its refusal. docs/structured-output.md states these limits."""

import re

from loadstone.errors import RequestError

MAX_CHARS = 1 << 19
MAX_DEPTH = 64
MAX_OPTIONALS = 8192

STEP_ITEMS = 1_000_000  # A string in a recursive GBNF grammar needs far more than llguidance's default.
ROW_ITEMS = 2_000
STEP_LEXER_FUEL = 200_000
LEXER_STATES = 50_000


def refusal(message: str) -> RequestError:
    return RequestError(message, "structured_outputs")


def require_small(text: str, name: str) -> None:
    if len(text) > MAX_CHARS:
        raise refusal(f"{name} has {len(text)} characters, above the limit of {MAX_CHARS}. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise refusal(f"{name} holds a lone surrogate, which is half of a character. Send valid Unicode.") from None


def require_few_optionals(grammar: str) -> None:
    """llguidance takes quadratic time over a run of optional items, before it looks at its own limits."""
    if len(re.findall(r"(?<![(\\])[?*]|\{0?,|\|\)|\(\|", grammar)) > MAX_OPTIONALS:
        raise refusal(f"The constraint has more than {MAX_OPTIONALS} optional items, such as x? or x*. Simplify it.")


def gist(report: str) -> str:
    """llguidance's report on one line, without its excerpt, its state or advice on its own settings."""
    cause = re.split("<non-verbose/>|<state>|; following special tokens|; either increase|\n   0: ", report)[0]
    lines = (line.strip() for line in cause.splitlines())
    kept = (line for line in lines if line.strip("^") and not line.partition(" |")[0].isdecimal())
    return " ".join(line if len(line) <= 200 else f"{line[:150]}...{line[-50:]}" for line in kept)[:600].rstrip(".")

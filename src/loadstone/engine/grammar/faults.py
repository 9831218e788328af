"""What a constraint may ask for, and its refusal. docs/structured-output.md states these limits."""

from loadstone.errors import RequestError

MAX_CHARS = 1 << 19
MAX_DEPTH = 64

STEP_ITEMS = 50_000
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


def gist(report: str) -> str:
    """llguidance's report on one line, without the excerpt of the grammar or the dump of its state."""
    cause = report.partition("<state>")[0].partition("; following special tokens")[0].partition("\n   0: ")[0]
    lines = (line.strip() for line in cause.splitlines())
    kept = (line for line in lines if line.strip("^") and not line.partition(" |")[0].isdecimal())
    return " ".join(line if len(line) <= 200 else f"{line[:150]}...{line[-50:]}" for line in kept)[:600].rstrip(".")

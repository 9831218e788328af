"""Each kind of constraint in llguidance's Lark."""

import functools
import json
import re
from typing import Any

from loadstone.engine.grammar.faults import refusal, require_small
from loadstone.engine.grammar.gbnf import is_gbnf, lark_from_gbnf
from loadstone.engine.grammar.schema import WHITESPACE, json_copy, json_rule
from loadstone.sampling.structured import StructuredOutputsParams
from loadstone.text import Tokenizer
from loadstone.text.constrained import control_tokens

_UNHEEDED_OPTION = re.compile(r"^[ \t]*[\w-]+[ \t]*\[(?:[^\]\n]*,)?[ \t]*(temperature|stop)[ \t]*=", re.MULTILINE)
_TAG_SHAPE = '{"triggers": [text], "structures": [{"begin": text, "schema": object, "end": text}]}'


def literal(tokenizer: Tokenizer, text: str) -> str:
    """Matches this text, with the control tokens in it as those tokens."""
    ids = {written: token_id for token_id, written in control_tokens(tokenizer).items() if written and written in text}
    parts = re.split(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True)))})", text) if ids else [text]
    return " ".join(f"<[{ids[part]}]>" if part in ids else json.dumps(part) for part in parts if part) or '""'


def grammar_of(params: StructuredOutputsParams, tokenizer: Tokenizer) -> str:
    if params.regex is not None:
        return f"start: {_regex(params.regex)}"
    if params.choice is not None:
        require_small("".join(params.choice), "choice")
        return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, params.choice))}"
    if params.grammar is not None:
        return _grammar(params.grammar)
    if params.structural_tag is not None:
        return _tagged(json_copy(params.structural_tag, "structural_tag"), params, tokenizer)
    return f"start: {_json(params.json, params)}"


def _json(schema: Any, params: StructuredOutputsParams) -> str:
    whitespace = None if params.disable_any_whitespace else params.whitespace_pattern or WHITESPACE
    schema = {"type": "object"} if schema is None else schema
    return json_rule(schema, whitespace=whitespace, closed=params.disable_additional_properties)


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    require_small(pattern, "regex")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise refusal("regex ends in a lone backslash. Double it, or leave it out.")
    return f"/{regex_to_lark(pattern, 'dws')}/" if pattern else '""'


def _grammar(text: str) -> str:
    require_small(text, "The grammar")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if not text.strip():
        raise refusal("The grammar is empty. Give Lark with a rule `start`, or GBNF with a rule `root`.")
    if is_gbnf(text):
        return lark_from_gbnf(text)
    if option := _UNHEEDED_OPTION.search(text):
        fix = "Use suffix= or lazy." if option[1] == "stop" else "Set the request's temperature."
        raise refusal(f"The grammar gives a rule the option {option[1]}=, which is not supported. {fix}")
    return text


def _tagged(tag: Any, params: StructuredOutputsParams, tokenizer: Tokenizer) -> str:
    """Free text, in which each trigger must go on to be one of the structures that begin with it."""
    quoted = functools.partial(literal, tokenizer)
    triggers, structures = _tag_parts(tag)
    bodies: dict[str, list[str]] = {}
    for each in structures:
        begin = each["begin"]
        trigger = min((trigger for trigger in triggers if begin.startswith(trigger)), key=len, default=None)
        if trigger is None:
            raise refusal(f"structural_tag begins a structure with {begin!r:.60}, which no trigger starts. Add one.")
        # A control token can be longer than its trigger, but is written whole.
        trigger = trigger if quoted(begin).startswith('"') else _through_control(trigger, begin, tokenizer)
        body = f"{quoted(begin.removeprefix(trigger))} {_json(each.get('schema') or {}, params)} {quoted(each['end'])}"
        bodies.setdefault(trigger, []).append(body)
    lines = [f"start: ({' | '.join(f'tag{number}' for number in range(len(bodies)))})* TEXT", "TEXT: /(?s:.*)/"]
    for number, (trigger, options) in enumerate(bodies.items()):
        lazy = "[lazy]" if quoted(trigger) == json.dumps(trigger) else ""
        lines += [f"head{number}{lazy}: TEXT {quoted(trigger)}", f"tag{number}: head{number} ({' | '.join(options)})"]
    return "\n".join(lines)


def _through_control(trigger: str, begin: str, tokenizer: Tokenizer) -> str:
    written = control_tokens(tokenizer).values()
    return max((each for each in written if begin.startswith(each)), key=len, default=trigger)


def _tag_parts(tag: Any) -> tuple[list[str], list[dict[str, Any]]]:
    match tag:
        case {"triggers": [_, *_] as triggers, "structures": [_, *_] as structures} if (
            len(triggers) <= 256
            and len(structures) <= 256
            and all(isinstance(trigger, str) and trigger for trigger in triggers)
            and all(map(_is_structure, structures))
        ):
            return list(triggers), list(structures)
    raise refusal(f"structural_tag must have the form {_TAG_SHAPE}, with 1 to 256 of each. `format` is not supported.")


def _is_structure(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("begin"), str) and isinstance(value.get("end"), str)

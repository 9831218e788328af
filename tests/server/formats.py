"""What the tests of gpt-oss's and Gemma 4's answers share."""

import json
import shutil

from tokenizers import Tokenizer

from tests.server.harness import CHAT, HELLO, scripted
from tests.text.calling import PAINT, function

TOOLS = [function("paint", PAINT), function("rest")]
STRICT = [function("paint", PAINT, strict=True), function("rest")]
NAMED = {"type": "function", "function": {"name": "paint"}}
ANSWER = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}}


def folder_with(tiny_folder, place, tokens, listed_ends=()):
    folder = shutil.copytree(tiny_folder, place / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    if listed_ends:
        ends = list(map(tokenizer.token_to_id, listed_ends))
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return folder


def reply(model, script, **body):
    """The reasoning, content, calls and finish reason, once a stream has been seen to give the same."""
    with scripted(model, script):
        whole = model.whole(CHAT, **{"messages": HELLO, **body})
        chunks = model.chunks(CHAT, **{"messages": HELLO, "stream_options": {"include_usage": True}, **body})
    (choice,), deltas = whole["choices"], [each["delta"] for chunk in chunks for each in chunk["choices"]]
    texts = [choice["message"].get(key) or "" for key in ("reasoning", "content")]
    assert texts == ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning", "content")]
    calls = [tuple(call["function"].values()) for call in choice["message"].get("tool_calls", ())]
    pieces = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ())]
    assert "".join(pieces) == "".join(arguments for _, arguments in calls)
    assert chunks[-1]["usage"]["completion_tokens_details"] == whole["usage"]["completion_tokens_details"]
    return *texts, calls, choice["finish_reason"]


def prompt_of(model, messages, **body):
    ids = model.whole("/tokenize", messages=messages, **body)["tokens"]
    return model.engine.tokenizer.decode(ids), ids


def calling_turn(*arguments, **more):
    calls = [{"id": f"c{at}", "function": {"name": "paint", "arguments": each}} for at, each in enumerate(arguments)]
    return {"role": "assistant", "tool_calls": calls, **more}


def result(index, content):
    return {"role": "tool", "tool_call_id": f"c{index}", "content": content}


def spelled(model, text):
    """In ordinary tokens, as a model writes a marker that it only quotes."""
    return [each for char in text for each in model.engine.tokenizer.encode(char, add_special_tokens=False)]

"""Anthropic's blocks and tools as a chat."""

import json
import re
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from loadstone.errors import RequestError
from loadstone.server.agents.objects import Content, Text, located, not_text, note, note_left_out, read
from loadstone.server.agents.sealing import unsealed
from loadstone.server.agents.transcript import Transcript, function_tool
from loadstone.server.anthropic.fields import CountFields
from loadstone.server.fields import Fields
from loadstone.server.toolset import Named, ToolChoice
from loadstone.server.wire import Json
from loadstone.text.roles import joined_turns

# Claude Code starts its system prompt with this line. It differs in each request, so nothing after it would be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class _Thinking(Fields):
    thinking: str = ""
    signature: str = ""


class _ToolUse(Fields):
    id: str
    name: str
    input: Json


class _ToolResult(Fields):
    tool_use_id: str
    content: Content = Field(default_factory=list)
    is_error: bool = False


class _ToolReference(Fields):
    tool_name: str


class _Tool(Fields):
    name: str
    description: str = ""
    input_schema: Json
    input_examples: list[Json] = Field(default_factory=list)
    strict: bool = False


def chat_of(fields: CountFields) -> tuple[list[Json], dict[str, Any]]:
    """The messages, and the other arguments for ChatTurn."""
    messages, tools = _messages(fields), _tools(fields)
    continues = messages[-1]["role"] == "assistant"
    if any(edit.get("keep") != "all" for edit in _edits(fields)):
        note("context_management is not applied: the model gets the whole conversation.")
    return [dict(turn) for turn in joined_turns(messages)], {
        "tools": tools or None,
        "tool_choice": _tool_choice(fields, tools),
        "parallel_tool_calls": not fields.tool_choice.disable_parallel_tool_use,
        "template_kwargs": _template_kwargs(fields),
        "add_generation_prompt": not continues,
        "continue_final_message": continues,
    }


def _edits(fields: CountFields) -> list[Json]:
    edits = fields.context_management.get("edits")
    return [edit for edit in edits if isinstance(edit, dict)] if isinstance(edits, list) else []


def _messages(fields: CountFields) -> list[Json]:
    transcript = Transcript()
    _add_system(transcript, fields.system, "system")
    for index, message in enumerate(fields.messages):
        _ADDERS[message.role](transcript, message.content, f"messages.{index}.content")
    messages = transcript.messages()
    if messages and messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise RequestError('messages needs a message of the user\'s, such as {"role": "user", "content": "Hi"}.')
    if "tool_calls" in messages[-1]:
        raise RequestError("messages ends in a tool_use block. Add a user message with its tool_result.", "messages")
    return messages


def _add_system(transcript: Transcript, blocks: Sequence[Json], where: str) -> None:
    texts = (_BILLING_LINE.sub("", _text(*each)) for each in located(blocks, where))
    if text := "\n".join(filter(None, texts)):
        transcript.say("system", text)


def _add_user(transcript: Transcript, blocks: Sequence[Json], where: str) -> None:
    texts = []
    for block, place in located(blocks, where):
        if block.get("type") == "tool_result":
            result = read(_ToolResult, block, place)
            text = "\n".join(_text(*each) for each in located(result.content, f"{place}.content"))
            # Templates have no flag for it.
            marked = f"Error: {text}" if result.is_error and text[:5].lower() != "error" else text
            transcript.result(result.tool_use_id, marked, place)
        else:
            texts.append(_text(block, place))
    if texts or not blocks:  # Without this turn, the model would go on with its last answer.
        transcript.say("user", "\n".join(texts))


def _add_assistant(transcript: Transcript, blocks: Sequence[Json], where: str) -> None:
    transcript.say("assistant", "")  # An empty turn still parts two of the user's.
    for block, place in located(blocks, where):
        match block.get("type"):
            case "thinking":
                thought = read(_Thinking, block, place)
                transcript.think(thought.thinking or unsealed(thought.signature))
            case "tool_use":
                use = read(_ToolUse, block, place)
                transcript.call(use.id, use.name, use.input)
            case "redacted_thinking":
                pass  # Only Anthropic can read it.
            case _:
                transcript.say("assistant", _text(block, place))


_ADDERS = {"system": _add_system, "user": _add_user, "assistant": _add_assistant}


def _text(block: Json, where: str) -> str:
    match block.get("type"):
        case "text":
            return read(Text, block, where).text
        case "tool_reference":  # Deferred tools are in the prompt from the start.
            return f"The tool {read(_ToolReference, block, where).tool_name} is available."
    raise not_text(block, where)


def _tools(fields: CountFields) -> list[Json]:
    tools = []
    for given, where in located(fields.tools, "tools"):
        if given.get("type") not in (None, "custom"):
            note_left_out(given["type"])
            continue
        tool = read(_Tool, given, where)
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples]
        description = "\n".join(filter(None, [tool.description, *examples]))
        tools.append(function_tool(tool.name, description, tool.input_schema, tool.strict))
    if fields.mcp_servers:
        note_left_out("mcp_servers")
    return tools


def _tool_choice(fields: CountFields, tools: Sequence[Json]) -> ToolChoice:
    choice, names = fields.tool_choice, [tool["function"]["name"] for tool in tools]
    if choice.type == "auto" or choice.type == "none":
        return choice.type
    if not names or (choice.type == "tool" and choice.name not in names):
        wanted = f"the tool {choice.name!r:.80}" if choice.type == "tool" else "a tool"
        raise RequestError(
            f"tool_choice asks for {wanted}, but tools has none such with an input_schema. This server cannot run "
            'Anthropic\'s own tools. Define the tool, or set tool_choice to {"type": "auto"}.',
            "tool_choice",
        )
    return Named(choice.name) if choice.type == "tool" else "required"


def _template_kwargs(fields: CountFields) -> Json:
    variables: Json = {}
    if fields.thinking:
        variables["enable_thinking"] = fields.thinking.type in ("enabled", "adaptive")
    if fields.output_config.effort:
        variables["reasoning_effort"] = fields.output_config.effort
    return variables | fields.chat_template_kwargs

"""Turns a chat request into the prompt that the engine runs."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from loadstone.errors import RequestError
from loadstone.text.calls.formats import GEMMA4, HARMONY_CALLS, CallFormat
from loadstone.text.calls.history import Tools, has_calls
from loadstone.text.calls.preambles import saying_first
from loadstone.text.calls.probe import ToolForm, tool_form_of
from loadstone.text.chat_forms import ChatForm
from loadstone.text.harmony import prompting
from loadstone.text.harmony.channels import NO_THOUGHT, OWN_TURN, Channels, channels_after
from loadstone.text.layout import laid_out
from loadstone.text.messages import Message, plain_messages
from loadstone.text.reasoning import AUTOMATIC, HARMONY_PARSER
from loadstone.text.template import render_chat, require_tool_list
from loadstone.text.tokenizer import Tokenizer
from loadstone.text.turn_end import TurnEnd

_TOOLS_AS_TEXT = (
    "The chat template has no way of offering tools that Loadstone knows, so they are described in the system prompt. "
    "A model that was trained for tools will use them better."
)
_NOT_FOR_HARMONY = "{flag} {name} cannot read this model, whose answers are read as Harmony instead. Leave it out."


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    tools: Tools | None = None,
    documents: Sequence[Mapping[str, Any]] | None = None,
    chat_template: str | None = None,
    tool_call_parser: str = "none",
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    template_kwargs: Mapping[str, Any] | None = None,
    trust_control_tokens: bool = False,
    add_special_tokens: bool = False,
    approve: Callable[[str], None] | None = None,
) -> tuple[str, list[int]]:
    """The prompt and its ids. Control-token text from users, tools and documents stays text, unless it is trusted.

    `tool_call_parser` will read the answer. `approve` sees the prompt before it is tokenised, and may raise.
    """
    if not isinstance(template_kwargs, Mapping | None):
        raise RequestError("chat_template_kwargs must be a dict of template variables.", "chat_template_kwargs")
    plain = plain_messages(messages)
    form = tokenizer._chats.chosen(chat_template, has_tools=tools is not None)
    if not re.search("[\"']developer[\"']", form.template):  # OpenAI's newer name for the system role.
        plain = [{**message, "role": "system"} if message["role"] == "developer" else message for message in plain]
    require_tool_list(tools)
    variables = dict(template_kwargs or {})
    skips_thinking = form.is_harmony and prompting.skips_thinking(variables)
    if form.is_harmony:
        plain, variables = list(map(prompting.with_final_text, plain)), prompting.with_known_effort(variables)
        tools = tools and prompting.with_written_defaults(tools)
    shielded = None if trust_control_tokens else form.shield.shielded(plain, [tools, documents])
    plain, (tools, documents) = shielded or (plain, (tools, documents))
    plain = prompting.with_preambles(plain) if form.is_harmony else plain
    given = {} if documents is None else {"documents": documents}
    render: Callable[..., str] = partial(
        render_chat,
        form.template,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        variables={**tokenizer._vocabulary.named_tokens, **given, **variables},
    )
    if documents and "documents" not in form.template:
        raise RequestError("The chat template has no place for documents. Put their text in a message.", "documents")
    uses_tools = tools or has_calls(plain)
    tool_form = _tool_form(tokenizer, form, tool_call_parser) if uses_tools else None
    if tools and tool_form and not (tool_form.shows_tools or tool_form.tools_in_system):
        form.warn_once(_TOOLS_AS_TEXT)
    if tool_form and tool_form.format is GEMMA4:
        render = saying_first(render, GEMMA4.opening)
    prompt = laid_out(plain, tools, tool_form, render, approve)
    if skips_thinking and prompt.endswith(OWN_TURN) and add_generation_prompt:
        prompt += NO_THOUGHT
    prompt, ids = (
        form.shield.encode(prompt) if shielded else (prompt, tokenizer.encode(prompt, add_special_tokens=False))
    )
    return prompt, tokenizer._vocabulary.with_special_ids(ids) if add_special_tokens else form.framed(ids)


def chat_turn_end(tokenizer: Tokenizer, chat_template: str | None = None, has_tools: bool = False) -> TurnEnd | None:
    """What follows an answer in such a chat, if anything does."""
    return tokenizer._chats.chosen(chat_template, has_tools=has_tools).turn_end


def chat_call_format(tokenizer: Tokenizer, chat_template: str | None, parser: str) -> CallFormat:
    """How the model is to write calls in a chat with tools."""
    return _tool_form(tokenizer, tokenizer._chats.chosen(chat_template, has_tools=True), parser).format


def chat_channels(
    tokenizer: Tokenizer, prompt_ids: Sequence[int], chat_template: str | None, has_tools: bool, *, parser: str
) -> Channels | None:
    """None unless the answer to this prompt is in Harmony. `parser` is the one for reasoning."""
    form = tokenizer._chats.chosen(chat_template, has_tools=has_tools)
    if not form.is_harmony:
        return None
    if parser not in (*AUTOMATIC, "none", HARMONY_PARSER):
        form.warn_once(_NOT_FOR_HARMONY.format(flag="--reasoning-parser", name=parser))
    return channels_after(tokenizer._vocabulary, prompt_ids, thinks=parser != "none")


def _tool_form(tokenizer: Tokenizer, form: ChatForm, parser: str) -> ToolForm:
    if form.is_harmony and parser != "none":
        if parser not in (*AUTOMATIC, HARMONY_CALLS):
            form.warn_once(_NOT_FOR_HARMONY.format(flag="--tool-call-parser", name=parser))
        parser = HARMONY_CALLS
    return tool_form_of(form.template, tokenizer._vocabulary, parser)

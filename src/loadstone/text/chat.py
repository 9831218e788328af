"""Turns a chat request into the prompt that the engine runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loadstone.errors import RequestError
from loadstone.text.messages import Message, plain_messages
from loadstone.text.template import chosen_template, render_chat
from loadstone.text.tokenizer import Tokenizer


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    template_kwargs: Mapping[str, Any] | None = None,
    trust_control_tokens: bool = False,
    add_special_tokens: bool = False,
    approve: Callable[[str], None] | None = None,
) -> tuple[str, list[int]]:
    """The prompt and its ids. Control-token text in user and tool messages stays text, unless it is trusted.

    `approve` sees the prompt before it is tokenised, and may raise.
    """
    if not isinstance(template_kwargs, Mapping | None):
        raise RequestError("chat_template_kwargs must be a dict of template variables.", "chat_template_kwargs")
    plain = plain_messages(messages)
    template = chosen_template(tokenizer._templates, chat_template, has_tools=tools is not None)
    shielded = None if trust_control_tokens else tokenizer._shield.shielded(plain, template)
    prompt = render_chat(
        template,
        shielded or plain,
        tools=tools,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        variables={**tokenizer._vocabulary.named_tokens, **(template_kwargs or {})},
    )
    if approve:
        approve(prompt)
    if not shielded:
        return prompt, tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
    prompt, ids = tokenizer._shield.encode(prompt, template)
    return prompt, tokenizer._vocabulary.with_special_ids(ids) if add_special_tokens else ids

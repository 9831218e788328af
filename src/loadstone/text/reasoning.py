"""Finds how a model sets its reasoning apart from its answer."""

from dataclasses import dataclass

from loadstone.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Reasoning:
    start: str
    end: str
    opened: bool
    """Whether the prompt has already written `start`. If not, the model may write it first, or not reason at all."""


def reasoning_after(
    tokenizer: Tokenizer, prompt: str, chat_template: str | None, has_tools: bool, *, parser: str
) -> Reasoning | None:
    """None if the answer to this prompt cannot begin with reasoning."""
    start, end = "<think>", "</think>"
    template = tokenizer._chats.chosen(chat_template, has_tools=has_tools).template
    if parser == "none" or end not in template or prompt.rstrip().endswith(end):
        return None
    return Reasoning(start, end, opened=prompt.rstrip().endswith(start))

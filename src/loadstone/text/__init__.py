"""Tokenizers, chat templates and streaming decode."""

from loadstone.text.calls.formats import TOOL_CALL_PARSERS
from loadstone.text.chat import chat_call_format, chat_channels, chat_turn_end, encode_chat
from loadstone.text.load import load_tokenizer, tokenizer_of
from loadstone.text.parsers import check_parsers
from loadstone.text.reasoning import REASONING_PARSERS, Reasoning, reasoning_after
from loadstone.text.stream import TextStream
from loadstone.text.template import check_template
from loadstone.text.tokenizer import (
    Tokenizer,
    doubtful_end_ids,
    end_token_ids,
    false_end_ids,
    fewest_tokens,
    longest_token_chars,
    template_origin,
    token_bytes,
    uses_plain_transcript,
)
from loadstone.text.turn_end import TurnEnd

__all__ = [
    "REASONING_PARSERS",
    "TOOL_CALL_PARSERS",
    "Reasoning",
    "TextStream",
    "Tokenizer",
    "TurnEnd",
    "chat_call_format",
    "chat_channels",
    "chat_turn_end",
    "check_parsers",
    "check_template",
    "doubtful_end_ids",
    "encode_chat",
    "end_token_ids",
    "false_end_ids",
    "fewest_tokens",
    "load_tokenizer",
    "longest_token_chars",
    "reasoning_after",
    "template_origin",
    "token_bytes",
    "tokenizer_of",
    "uses_plain_transcript",
]

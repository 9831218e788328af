"""Counts a prompt's tokens, also past the context."""

import sys
from collections.abc import Sequence
from typing import Any

from loadstone.engine.requests import ContextOverflowError
from loadstone.server.chatting import ChatTurn
from loadstone.server.service import Service
from loadstone.server.wire import Json

WHOLE_PROMPT = sys.maxsize
"""As `keep_last`: a prompt that is too long is still tokenised, so its error has the exact length."""


def prompt_length(service: Service, messages: Sequence[Json], **options: Any) -> int:
    """`options` are ChatTurn's."""
    try:
        return len(ChatTurn(service, messages, keep_last=WHOLE_PROMPT, **options).prompt.token_ids)
    except ContextOverflowError as error:
        return error.prompt_tokens

"""The chat that a request for a response stands for."""

from collections.abc import Sequence
from typing import Any

from loadstone.engine.requests import ContextOverflowError
from loadstone.server.chatting import ChatTurn
from loadstone.server.openai.responses.conversation import Conversation
from loadstone.server.openai.responses.fields import ResponseFields
from loadstone.server.openai.responses.store import Store
from loadstone.server.openai.responses.truncation import shortened
from loadstone.server.service import Service
from loadstone.server.wire import Json, json_text


class Chat:
    def __init__(self, service: Service, fields: ResponseFields, store: Store) -> None:
        self._service, self._fields = service, fields
        conversation = Conversation(fields, store)
        self.toolbox, self._loaded_tools = conversation.toolbox, conversation.loaded_tools
        self._options: dict[str, Any] = {
            **self.toolbox.offered(fields.tool_choice),
            "parallel_tool_calls": fields.parallel_tool_calls,
            "reasoning_effort": fields.reasoning.effort,
            "template_kwargs": fields.chat_template_kwargs,
        }
        messages = conversation.messages
        self._messages = shortened(messages, self._leaves_room) if fields.truncation == "auto" else messages

    def turn(self, must_fit: bool = True) -> ChatTurn:
        return ChatTurn(self._service, self._instructed(self._messages), must_fit=must_fit, **self._options)

    def history(self) -> str:
        """What a later response inherits, which the instructions are not part of."""
        return json_text({"messages": self._messages, "tools": self._loaded_tools})

    def _instructed(self, messages: Sequence[Json]) -> list[Json]:
        first = [{"role": "system", "content": self._fields.instructions}] if self._fields.instructions else []
        return [*first, *messages]

    def _leaves_room(self, messages: Sequence[Json]) -> bool:
        context = self._service.engine.max_model_len
        try:
            prompt = ChatTurn(self._service, self._instructed(messages), **self._options).prompt
        except ContextOverflowError:
            return False
        return context - len(prompt.token_ids) >= min(self._fields.token_limit or context // 8, context // 2)

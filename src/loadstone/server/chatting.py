"""One turn of a chat, whatever the protocol: its prompt, its request, and the parts of its answer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from loadstone.engine.grammar import json_rule
from loadstone.engine.requests import Request
from loadstone.errors import RequestError
from loadstone.sampling.params import SamplingParams
from loadstone.server.answer_reader import AnswerReader, ChannelReader, MarkerReader
from loadstone.server.service import Service
from loadstone.server.toolset import Named, ToolChoice, Toolset
from loadstone.text import chat_call_format
from loadstone.text.answer import AnswerParser
from loadstone.text.calls.forcing import only_calls, text_or_calls
from loadstone.text.calls.reading import Calling
from loadstone.text.calls.rules import Rules
from loadstone.text.constrained import control_tokens_in
from loadstone.text.harmony.forcing import calls_rule
from loadstone.text.harmony.reading import HarmonyParser
from loadstone.text.messages import Message, checked_messages
from loadstone.text.roles import SYSTEM_ROLES


class ChatTurn:
    def __init__(
        self,
        service: Service,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = "auto",
        allowed_tools: Collection[str] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        keep_last: int | None = None,
        **options: Any,
    ) -> None:
        """Messages and tools are in the form of OpenAI's chat. `options` are those of `text.encode_chat`."""
        settings, self._engine = service.settings, service.engine
        self._toolset = toolset = Toolset(tools, tool_choice, allowed_tools)
        parser = settings.tool_call_parser
        if toolset.is_forced and parser == "none":
            message = (
                "tool_choice asks for a call, but this server runs with --tool-call-parser none. Leave either out."
            )
            raise RequestError(message, "tool_choice")
        effort = {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none"}
        asked = {**(effort if reasoning_effort else {}), **(template_kwargs or {})}
        system = settings.system_prompt
        if system and not any(message["role"] in SYSTEM_ROLES for message in checked_messages(messages)):
            messages = [{"role": "system", "content": system}, *messages]
        self.prompt = self._engine.requests.chat_prompt(
            messages,
            keep_last=keep_last,
            tools=toolset.shown or None,
            tool_call_parser=parser,
            template_kwargs={**settings.default_chat_template_kwargs, **asked},
            **options,
        )

        self._calling, self._tokens = None, dict(self.prompt.markers)
        if toolset.callable and parser != "none":
            format = chat_call_format(self._engine.tokenizer, options.get("chat_template"), parser)
            format.require_writable(toolset.tools)
            several = parallel_tool_calls and not isinstance(tool_choice, Named)
            self._calling = Calling(format, toolset.tools, several)
            self._tokens |= control_tokens_in(self._engine.tokenizer, format.markers)
        self._hidden = tuple(self._tokens)

    def request(self, params: SamplingParams, adapter: str | None = None, cache_salt: str = "") -> Request:
        # A marker in a constrained text has been spelled out, and taking it away could break the constraint.
        if not params.skip_special_tokens or params.structured_outputs:
            self._hidden = ()
        constraint, calls = params.structured_outputs, None
        if self._calling and (self._toolset.needs_grammar or constraint):
            self._calling = replace(self._calling, only_first=constraint is not None)
            calls = self._grammar(self._calling)
            # A constraint is on what is said, so it leaves the model free to call instead.
            params = replace(params, structured_outputs=None) if self._toolset.is_forced else params
        request = self._engine.requests.request(self.prompt, params, adapter, cache_salt, calls)
        if channels := self.prompt.channels:
            return replace(request, signs=channels.signs)
        return replace(request, shown_ids=frozenset(self._tokens.values()))

    def reader(self) -> AnswerReader:
        """For one answer to the request."""
        if channels := self.prompt.channels:
            return ChannelReader(HarmonyParser(channels, self._calling), channels)
        reasoning = self.prompt.reasoning
        return MarkerReader(AnswerParser(reasoning, self._calling, self._hidden), reasoning, self._engine.tokenizer)

    def _grammar(self, calling: Calling) -> str:
        rules, tools = Rules(self._tokens, json_rule), self._toolset.callable
        or_text = not (self._toolset.is_forced or calling.only_first)
        if channels := self.prompt.channels:
            return rules.grammar(calls_rule(rules, channels, tools, or_text))
        answers = text_or_calls if or_text else only_calls
        return rules.grammar(answers(rules, calling.format, tools, calling.parallel))

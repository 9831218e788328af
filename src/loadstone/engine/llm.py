"""The Python interface, shaped as vLLM's."""

import contextlib
import sys
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from loadstone.engine.adapters import LoRARequest
from loadstone.engine.loading import load
from loadstone.engine.outputs import RequestOutput
from loadstone.engine.requests import Prompt, Request
from loadstone.engine.settings import EngineSettings, Location
from loadstone.engine.waiting import outputs_of
from loadstone.errors import RequestError, SettingsError
from loadstone.progress import terminal_progress
from loadstone.sampling.params import SamplingParams
from loadstone.text import Tokenizer, check_template

PromptInput = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A loaded model. Calls from several threads are batched together."""

    def __init__(self, model: Location, **settings: Any) -> None:
        """`model` is a folder, a file or a hub id. docs/settings.md lists the settings."""
        chosen = EngineSettings.from_keywords(model=model, **settings)
        if chosen.chat_template is not None:
            try:
                check_template(chosen.chat_template)
            except RequestError as error:
                raise SettingsError(str(error)) from None
        with terminal_progress() as progress:
            loaded = load(chosen, progress)
        self._engine, self._adapters = loaded.engine, loaded.adapters

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own defaults, which apply when no sampling parameters are given."""
        return SamplingParams(**self._engine.sampling_defaults)

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Continue each prompt: a string, or a dict with `prompt` or `prompt_token_ids`. Results are in input order."""
        given = prompts if isinstance(prompts, list | tuple) else [prompts]
        return self._finish([self._prompt(prompt) for prompt in given], sampling_params, use_tqdm, lora_request)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        if chat_template_content_format not in ("auto", "string"):
            raise RequestError(
                "chat_template_content_format must be auto or string: templates get each message as one string.",
                "chat_template_content_format",
            )
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        options = (chat_template, add_generation_prompt, continue_final_message, tools, chat_template_kwargs)
        prompts = [self._chat_prompt(conversation, *options) for conversation in conversations]
        return self._finish(prompts, sampling_params, use_tqdm, lora_request)

    def stream(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Like `generate` for one prompt, with an output for each token that holds only what is new."""
        requests = self._requests([self._prompt(prompt)], sampling_params, lora_request)
        return outputs_of(self._engine, requests, stream=True)

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Like `chat` for one conversation, with an output for each token that holds only what is new."""
        options = (chat_template, add_generation_prompt, continue_final_message, tools, chat_template_kwargs)
        prompt = self._chat_prompt(messages, *options)
        return outputs_of(self._engine, self._requests([prompt], sampling_params, lora_request), stream=True)

    def _prompt(self, given: Any) -> Prompt:
        maker = self._engine.requests
        match given:
            case str(text):
                return maker.text_prompt(text)
            case {"prompt_token_ids": ids, **rest} if not rest:
                return maker.token_prompt(ids)
            case {"prompt_token_ids": ids, "prompt": str() | None as label, **rest} if not rest:
                return maker.token_prompt(ids, label)
            case {"prompt": str(text), **rest} if not rest:
                return maker.text_prompt(text)
        raise RequestError(
            'A prompt must be a string, {"prompt": text} or {"prompt_token_ids": [...]}, '
            f"but one is {given!r:.80}. For messages, use chat().",
            "prompt",
        )

    def _chat_prompt(
        self,
        messages: Conversation,
        chat_template: str | None,
        add_generation_prompt: bool,
        continue_final_message: bool,
        tools: Sequence[Mapping[str, Any]] | None,
        chat_template_kwargs: Mapping[str, Any] | None,
    ) -> Prompt:
        return self._engine.requests.chat_prompt(
            messages,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            template_kwargs=chat_template_kwargs,
        )

    def _requests(self, prompts: list[Prompt], given: Params, adapters: Adapters) -> list[Request]:
        given = self.get_default_sampling_params() if given is None else given
        params: Sequence[Any] = given if isinstance(given, list | tuple) else [given] * len(prompts)
        if len(params) != len(prompts) or not all(isinstance(each, SamplingParams) for each in params):
            raise RequestError(
                f"sampling_params must be one SamplingParams, or a list of {len(prompts)}: one for each prompt.",
                "sampling_params",
            )
        return self._with_adapters(list(map(self._engine.requests.request, prompts, params)), adapters)

    def _with_adapters(self, requests: list[Request], given: Adapters) -> list[Request]:
        choices: Sequence[Any] = given if isinstance(given, list | tuple) else [given] * len(requests)
        if len(choices) != len(requests) or not all(isinstance(each, LoRARequest | None) for each in choices):
            raise RequestError(
                f"lora_request must be one loadstone.LoRARequest, or a list of {len(requests)}: one or None for each "
                "prompt.",
                "lora_request",
            )
        if not any(choices):
            return requests
        if self._adapters is None:
            raise RequestError("lora_request needs a model that was loaded with enable_lora=True.", "lora_request")
        return self._adapters.apply(requests, choices)

    def _finish(
        self, prompts: list[Prompt], params: Params, use_tqdm: bool, lora_request: Adapters
    ) -> list[RequestOutput]:
        requests = self._requests(prompts, params, lora_request)
        with contextlib.closing(outputs_of(self._engine, requests, stream=False)) as outputs:
            if use_tqdm and sys.stderr.isatty():
                from tqdm import tqdm

                results = {out.request_id: out for out in tqdm(outputs, "Processed prompts", total=len(requests))}
            else:
                results = {out.request_id: out for out in outputs}
        return [results[request.id] for request in requests]

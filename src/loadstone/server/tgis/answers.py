"""Words one request's results as TGIS's GenerationResponse messages."""

import math
from collections.abc import Sequence

from loadstone.engine.outputs import CompletionOutput, Logprobs, RequestOutput
from loadstone.engine.requests import Request
from loadstone.server.openai.logprobs import likeliest
from loadstone.server.tgis.messages import CLASSES, Message
from loadstone.server.wire import Json
from loadstone.text import TextStream, Tokenizer
from loadstone.text.spans import token_spelling

_Response = CLASSES["GenerationResponse"]


class Answer:
    """`opening`, then `news` of each output, then `closing`, give the messages of a stream."""

    def __init__(self, request: Request, text: str, options: Message, tokenizer: Tokenizer) -> None:
        self.request, self._options, self._tokenizer = request, options, tokenizer
        self._echo = text if options.input_text else ""
        self._seed = request.sampler.seed if request.params.temperature else 0
        self._token_ids: list[int] = []
        self._chars_sent = 0
        self._finished = False

    @property
    def lists_input_next(self) -> bool:
        """That takes time in proportion to the prompt."""
        return self._options.input_tokens and not self._token_ids

    def opening(self) -> Message:
        return _Response(input_token_count=len(self.request.prompt.token_ids), text=self._echo, seed=self._seed)

    def news(self, output: RequestOutput) -> list[Message]:
        (answer,), messages = output.outputs, []
        if self.lists_input_next:
            listed = self._tokens(output.prompt_token_ids, output.prompt_logprobs)
            messages.append(_Response(input_token_count=len(listed), input_tokens=listed))
        self._token_ids += answer.token_ids
        self._chars_sent += len(answer.text)
        self._finished = answer.finished()
        tokens = self._tokens(answer.token_ids, answer.logprobs) if self._options.generated_tokens else []
        fields = {"text": answer.text, **self._ending(answer)}
        return [*messages, _Response(generated_token_count=len(self._token_ids), tokens=tokens, **fields)]

    def closing(self) -> list[Message]:
        """An answer that is not finished by now has met its time limit."""
        if self._finished:
            return []
        request, count = self.request, len(self._token_ids)
        # The engine holds back text that might become a stop sequence.
        prompt_ids = () if request.encoder_decoder else request.prompt.token_ids
        stream = TextStream(self._tokenizer, prompt_ids, skip_special_tokens=request.params.skip_special_tokens)
        held = "".join(map(stream.push, self._token_ids))[self._chars_sent :]
        return [_Response(generated_token_count=count, text=held, stop_reason="TIME_LIMIT", seed=self._seed)]

    def whole(self, outputs: Sequence[RequestOutput]) -> Message:
        merged = self.opening()
        texts = [merged.text, "\n\n" if self._options.input_text and self.request.encoder_decoder else ""]
        for message in [*(message for output in outputs for message in self.news(output)), *self.closing()]:
            merged.MergeFrom(message)
            texts.append(message.text)
        merged.text = "".join(texts)
        return merged

    def _ending(self, answer: CompletionOutput) -> Json:
        if not answer.finished():
            return {}
        ending: Json = {"seed": self._seed}
        if answer.finish_reason == "length":
            was_cut = self.request.max_tokens != self.request.params.max_tokens
            return ending | {"stop_reason": "TOKEN_LIMIT" if was_cut else "MAX_TOKENS"}
        if answer.stop_reason is not None:
            return ending | {"stop_reason": "STOP_SEQUENCE", "stop_sequence": answer.stop_reason}
        params = self.request.params
        if params.include_stop_str_in_output:  # The engine then writes the end token too, which TGIS never does.
            end = self._tokenizer.decode(answer.token_ids[-1], params.skip_special_tokens)
            ending["text"] = answer.text.removesuffix(end)
        return ending | {"stop_reason": "EOS_TOKEN"}

    def _tokens(self, token_ids: Sequence[int], positions: Sequence[Logprobs | None] | None) -> list[Json]:
        pairs = zip(token_ids, positions or [None] * len(token_ids), strict=True)
        return [self._token(token_id, position) for token_id, position in pairs]

    def _token(self, token_id: int, position: Logprobs | None) -> Json:
        def described(each: int) -> Json:
            logprob = position[each].logprob if position else math.nan
            return {"text": token_spelling(self._tokenizer, each), "logprob": logprob if options.token_logprobs else 0}

        options = self._options
        return {
            **described(token_id),
            "rank": position[token_id].rank if position and options.token_ranks else 0,
            "top_tokens": [described(other) for other, _ in likeliest(position or {}, options.top_n_tokens)],
        }

"""Words results as TGI does, whole or token by token."""

from collections.abc import Sequence
from typing import Any

from loadstone.engine.outputs import CompletionOutput, Logprobs, RequestOutput
from loadstone.engine.requests import Request
from loadstone.server.exchange import Exchange
from loadstone.server.failures import Failure
from loadstone.server.fields import checked
from loadstone.server.openai.logprobs import likeliest
from loadstone.server.service import Service
from loadstone.server.tgi.errors import error_body
from loadstone.server.tgi.fields import GenerateFields, requests_for
from loadstone.server.wire import Json, event
from loadstone.text import TextStream, token_bytes
from loadstone.text.spans import is_special_token, token_spelling


class TgiExchange(Exchange):
    def __init__(self, service: Service, body: Json, stream: bool | None) -> None:
        """A `stream` of None is for POST /, which follows Hugging Face's Inference API."""
        fields, self._tokenizer = checked(GenerateFields, body), service.engine.tokenizer
        self._given, self._in_list = fields.parameters, stream is None
        self.stream = fields.stream if stream is None else stream
        self.requests = requests_for(service, fields, self.stream)
        echoes = self._given.return_full_text
        if echoes is None:
            echoes = self._in_list and not service.engine.requests.encoder_decoder
        self._echo = fields.inputs if echoes else ""
        self._texts: list[str] = []
        self._token_texts = self._text_stream()

    def whole(self, outputs: Sequence[RequestOutput]) -> Json | list[Any]:
        best, *others = sorted(zip(self.requests, outputs, strict=True), key=lambda pair: -_mean_logprob(pair[1]))
        reply = self._text(best[1])
        if self._given.details or self._given.decoder_input_details:
            reply["details"] = self._details(*best)
            if others:
                reply["details"]["best_of_sequences"] = [self._text(pair[1]) | self._details(*pair) for pair in others]
        return [reply] if self._in_list else reply

    def opening(self) -> str:
        return ""

    def news(self, output: RequestOutput) -> str:
        (answer,) = output.outputs
        self._texts.append(answer.text)
        (token,), count = self._tokens(answer, self._token_texts), len(self._texts)
        data = {"index": count, "token": token, "generated_text": None, "details": None}
        if self._given.top_n_tokens:
            (data["top_tokens"],) = self._top_tokens(answer)
        if answer.finished():
            data["generated_text"] = self._echo + "".join(self._texts)
            if self._given.details:
                summary = self._summary(self.requests[0], answer, count)
                data["details"] = summary | {"input_length": len(output.prompt_token_ids)}
        return event(data)

    def closing(self, failure: Failure | None) -> str:
        return event(error_body(failure)) if failure else ""

    def _text(self, output: RequestOutput) -> Json:
        return {"generated_text": self._echo + output.outputs[0].text}

    def _summary(self, request: Request, answer: CompletionOutput, count: int) -> Json:
        stopped_by = "eos_token" if answer.stop_reason is None else "stop_sequence"
        return {
            "finish_reason": "length" if answer.finish_reason == "length" else stopped_by,
            "generated_tokens": count,
            "seed": request.sampler.seed if self._given.samples else None,
        }

    def _details(self, request: Request, output: RequestOutput) -> Json:
        (answer,) = output.outputs
        return {
            **self._summary(request, answer, len(answer.token_ids)),
            "prefill": self._prefill(output) if self._given.decoder_input_details else [],
            "tokens": self._tokens(answer, self._text_stream()),
            **({"top_tokens": self._top_tokens(answer)} if self._given.top_n_tokens else {}),
        }

    def _prefill(self, output: RequestOutput) -> list[Json]:
        token_ids = output.prompt_token_ids
        pairs = zip(token_ids, output.prompt_logprobs or [None] * len(token_ids), strict=True)
        return [
            {"id": each, "text": self._text_alone(each), "logprob": position[each].logprob if position else None}
            for each, position in pairs
        ]

    def _tokens(self, answer: CompletionOutput, texts: TextStream) -> list[Json]:
        """Clients join the texts, so a character of several tokens goes to the last of them."""
        pairs = zip(answer.token_ids, answer.logprobs or (), strict=True)
        tokens = [self._token(token_id, position, texts.push(token_id)) for token_id, position in pairs]
        if answer.finished() and not tokens[-1]["special"]:
            tokens[-1]["text"] += texts.finish()
        return tokens

    def _top_tokens(self, answer: CompletionOutput) -> list[list[Json]]:
        count = self._given.top_n_tokens
        return [
            [self._token(token_id, position, self._text_alone(token_id)) for token_id, _ in likeliest(position, count)]
            for position in answer.logprobs or ()
        ]

    def _token(self, token_id: int, position: Logprobs, text: str) -> Json:
        special = is_special_token(self._tokenizer, token_id)
        shown = token_spelling(self._tokenizer, token_id) if special else text
        return {"id": token_id, "text": shown, "logprob": position[token_id].logprob, "special": special}

    def _text_alone(self, token_id: int) -> str:
        return token_bytes(self._tokenizer, token_id).decode(errors="replace")

    def _text_stream(self) -> TextStream:
        """Unlike the engine's, this one holds back nothing for the sake of stop sequences."""
        request = self.requests[0]
        return TextStream(self._tokenizer, () if request.encoder_decoder else request.prompt.token_ids)


def _mean_logprob(output: RequestOutput) -> float:
    (answer,) = output.outputs
    return (answer.cumulative_logprob or 0.0) / len(answer.token_ids)

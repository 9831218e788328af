"""What each method of the service does."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import TypeVar

from loadstone.engine.outputs import RequestOutput
from loadstone.errors import RequestError
from loadstone.server.failures import Failure
from loadstone.server.outputs import Outputs
from loadstone.server.room import require_listable
from loadstone.server.service import Service
from loadstone.server.tgis.answers import Answer
from loadstone.server.tgis.messages import CLASSES, Message
from loadstone.server.tgis.parameters import requests_for
from loadstone.text.spans import token_spans, token_spelling

GENERATION_SERVICE = "fmaas.GenerationService"
_MAX_TEXTS_TO_TOKENIZE = 10_000

T = TypeVar("T")
Send = Callable[[Message], Awaitable[None]]


async def generate(service: Service, call: Message) -> Message:
    deadline = _deadline(call)
    answers = await _answers(service, call, call.requests)
    heard: dict[str, list[RequestOutput]] = {answer.request.id: [] for answer in answers}
    if answers:
        # Only a time limit needs the tokens of answers that are not finished.
        with service.generating([answer.request for answer in answers], deadline is not None) as outputs:
            async for output in _until(deadline, outputs):
                heard[output.request_id].append(output)
    wholes = (answer.whole(heard[answer.request.id]) for answer in answers)
    return await service.in_thread(0, lambda: CLASSES["BatchedGenerationResponse"](responses=wholes))


async def generate_stream(service: Service, call: Message, send: Send) -> None:
    if not call.HasField("request"):
        raise RequestError("request is missing. Set its text to the prompt.")
    deadline = _deadline(call)
    (answer,) = await _answers(service, call, [call.request])
    with service.generating([answer.request], True) as outputs:
        await send(answer.opening())
        async for output in _until(deadline, outputs):
            messages = await asyncio.to_thread(answer.news, output) if answer.lists_input_next else answer.news(output)
            for message in messages:
                await send(message)
    for message in await asyncio.to_thread(answer.closing):
        await send(message)


async def tokenize(service: Service, call: Message) -> Message:
    def tokenized(text: str) -> dict[str, object]:
        spans = token_spans(tokenizer, text)[-call.truncate_input_tokens :]
        return {
            "token_count": len(spans),
            "tokens": [token_spelling(tokenizer, span.token_id) for span in spans] if call.return_tokens else [],
            "offsets": [{"start": span.start, "end": span.end} for span in spans] if call.return_offsets else [],
        }

    tokenizer, count = service.engine.tokenizer, len(call.requests)
    if count > _MAX_TEXTS_TO_TOKENIZE:
        raise RequestError(f"The batch has {count:,} texts, but the limit is {_MAX_TEXTS_TO_TOKENIZE:,}. Split it.")
    require_listable(sum(len(each.text) for each in call.requests))
    responses = (tokenized(each.text) for each in call.requests)
    return await _prepared(service, call, lambda: CLASSES["BatchedTokenizeResponse"](responses=responses))


async def model_info(service: Service, call: Message) -> Message:
    engine = service.engine
    return CLASSES["ModelInfoResponse"](
        model_kind="ENCODER_DECODER" if engine.requests.encoder_decoder else "DECODER_ONLY",
        max_sequence_length=engine.max_model_len,
        max_new_tokens=min(service.settings.max_new_tokens or engine.max_model_len, engine.max_model_len - 1),
    )


async def check_health(service: Service, call: Message) -> Message:
    if call.service not in ("", GENERATION_SERVICE):
        raise Failure(HTTPStatus.NOT_FOUND, f"The only service here is {GENERATION_SERVICE}. Name it, or none.")
    is_down = service.engine.failure or service.stopping
    return CLASSES["HealthCheckResponse"](status="NOT_SERVING" if is_down else "SERVING")


async def _answers(service: Service, call: Message, inputs: Sequence[Message]) -> list[Answer]:
    def checked() -> list[Answer]:
        texts = [each.text for each in inputs]
        pairs = zip(requests_for(service, call, texts), texts, strict=True)
        return [Answer(request, text, call.params.response, service.engine.tokenizer) for request, text in pairs]

    return await _prepared(service, call, checked)


async def _prepared(service: Service, call: Message, work: Callable[[], T]) -> T:
    with service.preparing():
        return await service.in_thread(call.ByteSize(), work)


def _deadline(call: Message) -> float | None:
    millis: int = call.params.stopping.time_limit_millis
    return asyncio.get_running_loop().time() + millis / 1000 if millis else None


async def _until(deadline: float | None, outputs: Outputs) -> AsyncIterator[RequestOutput]:
    with contextlib.suppress(TimeoutError, StopAsyncIteration):
        while True:
            async with asyncio.timeout_at(deadline):
                output = await anext(outputs)
            yield output

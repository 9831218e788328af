"""Text to tokens and back, as vLLM, Aphrodite and llama.cpp's server offer it."""

from typing import Any, Literal

from fastapi import Request, Response

from loadstone.errors import RequestError
from loadstone.sampling.prepare import known_tokens
from loadstone.server.exchange import respond
from loadstone.server.fields import Fields, checked
from loadstone.server.openai.chat import PromptFields
from loadstone.server.openai.errors import error_body
from loadstone.server.routing import Routes
from loadstone.server.service import Service, service_of
from loadstone.server.wire import Json, json_response
from loadstone.text import Tokenizer, token_bytes

router = Routes("Tokens", error_body)


class TokenizeFields(PromptFields):
    """One of messages, prompt and content."""

    model: str | None = None
    return_token_strs: bool = False
    messages: list[Any] = []  # noqa: RUF012 (pydantic copies it)
    prompt: str | None = None

    content: str | None = None
    add_special: bool = False
    parse_special: Literal[True] = True
    with_pieces: bool = False


class DetokenizeFields(Fields):
    model: str | None = None
    tokens: list[Any]


@router.takes("/v1/tokenize", TokenizeFields)
async def tokenize_route(http: Request) -> Response:
    """The tokens of a text or a chat, however long it is."""
    return await respond(http, tokenize)


@router.takes("/detokenize", DetokenizeFields)
@router.takes("/v1/detokenize", DetokenizeFields)
async def detokenize_route(http: Request) -> Response:
    """The text of some tokens."""
    return await respond(http, _detokenize)


@router.get("/tokenizer_info")
async def tokenizer_info(http: Request) -> Response:
    """The tokenizer's special tokens and chat template."""
    engine = service_of(http).engine
    tokenizer, pad = engine.tokenizer, engine.tokenizer.pad_token_id
    return json_response(
        {
            "tokenizer_class": type(tokenizer).__name__,
            "bos_token": tokenizer.bos_token,
            "eos_token": tokenizer.eos_token,
            "pad_token": None if pad is None else tokenizer.convert_ids_to_tokens(pad),
            "vocab_size": len(tokenizer),
            "model_max_length": engine.max_model_len,
            "chat_template": tokenizer.chat_template,
        }
    )


def tokenize(service: Service, body: Json) -> Response:
    fields, tokenizer = checked(TokenizeFields, body), service.engine.tokenizer
    service.require_model(fields.model)
    if len(fields.model_fields_set & {"prompt", "messages", "content"}) != 1:
        raise RequestError("Give exactly one of prompt, messages and content.", "prompt")
    if (text := fields.content if fields.prompt is None else fields.prompt) is None:
        token_ids = fields.turn(service, must_fit=False).prompt.token_ids
    elif "add_special_tokens" in fields.model_fields_set:
        token_ids = tokenizer.encode(text, fields.add_special_tokens)
    else:
        token_ids = tokenizer.encode(text, fields.content is None or fields.add_special)
    return json_response(
        {
            "count": len(token_ids),
            "max_model_len": service.engine.max_model_len,
            "tokens": [_piece(tokenizer, each) for each in token_ids] if fields.with_pieces else token_ids,
            "token_strs": tokenizer.convert_ids_to_tokens(token_ids) if fields.return_token_strs else None,
        }
    )


def _piece(tokenizer: Tokenizer, token_id: int) -> Json:
    data = token_bytes(tokenizer, token_id)
    try:
        return {"id": token_id, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token_id, "piece": list(data)}


def _detokenize(service: Service, body: Json) -> Response:
    fields, tokenizer = checked(DetokenizeFields, body), service.engine.tokenizer
    service.require_model(fields.model)
    # The model may have rows that pad its vocabulary, and may choose them. They decode to nothing.
    size = max(len(tokenizer), service.engine.requests.vocab_size)
    text = tokenizer.decode(known_tokens(fields.tokens, size, "tokens"))
    return json_response({"prompt": text, "content": text})

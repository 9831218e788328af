"""KoboldAI's routes. Those under /api/v1 are also under /api/latest."""

from functools import partial

from fastapi import Request, Response

from loadstone.server.body import json_object, read_body
from loadstone.server.exchange import respond
from loadstone.server.fields import Fields, checked
from loadstone.server.kobold.fields import KoboldFields
from loadstone.server.kobold.generating import KoboldExchange, KoboldState, error_body
from loadstone.server.room import require_listable
from loadstone.server.routing import Routes
from loadstone.server.service import Service, service_of
from loadstone.server.wire import Json, json_response

router = Routes("KoboldAI", error_body)


class GenkeyFields(Fields):
    genkey: str = ""


class TokenCountFields(Fields):
    prompt: str


@router.takes("/api/v1/generate", KoboldFields)
@router.post("/api/latest/generate", include_in_schema=False)
async def generate(http: Request) -> Response:
    """Continue a story."""
    return await respond(http, partial(KoboldExchange, state=_state(http), stream=False))


@router.takes("/api/extra/generate/stream", KoboldFields)
async def generate_stream(http: Request) -> Response:
    """Continue a story, with one event for each token."""
    return await respond(http, partial(KoboldExchange, state=_state(http), stream=True))


@router.takes("/api/extra/generate/check", GenkeyFields)
@router.get("/api/extra/generate/check", include_in_schema=False)
async def check(http: Request) -> Response:
    """The text so far of the request that has this genkey."""
    exchange = await _named_exchange(http)
    return json_response(exchange.whole([]) if exchange else {"results": [{"text": ""}]})


@router.takes("/api/extra/abort", GenkeyFields)
async def abort(http: Request) -> Response:
    """End the request that has this genkey. It replies with its text so far."""
    if exchange := await _named_exchange(http):
        exchange.ended_early.set()
    return json_response({})


@router.takes("/api/extra/tokencount", TokenCountFields)
async def count_tokens(http: Request) -> Response:
    """The number of a text's tokens, and their ids."""

    def counted(service: Service, body: Json) -> Response:
        text = checked(TokenCountFields, body).prompt
        require_listable(len(text))
        token_ids = service.engine.tokenizer.encode(text)
        return json_response({"value": len(token_ids), "ids": token_ids})

    return await respond(http, counted)


@router.get("/api/v1/model")
@router.get("/api/latest/model", include_in_schema=False)
async def model(http: Request) -> Response:
    """The model's name, as Aphrodite gives it."""
    return json_response({"result": f"aphrodite/{service_of(http).model_name}"})


@router.get("/api/v1/config/max_length")
@router.get("/api/v1/config/max_context_length")
@router.get("/api/extra/true_max_context_length")
@router.get("/api/latest/config/max_length", include_in_schema=False)
@router.get("/api/latest/config/max_context_length", include_in_schema=False)
async def context_length(http: Request) -> Response:
    """The context's length in tokens."""
    return json_response({"value": service_of(http).engine.max_model_len})


@router.get("/api/v1/info/version")
@router.get("/api/latest/info/version", include_in_schema=False)
async def koboldai_version() -> Response:
    """The version of KoboldAI's interface, by which clients choose features."""
    return json_response({"result": "1.2.4"})


@router.get("/api/extra/version")
async def koboldcpp_version() -> Response:
    """The version of KoboldCpp's additions, by which clients choose features."""
    return json_response({"result": "KoboldCpp", "version": "1.63"})


@router.get("/api/v1/config/soft_prompts_list")
@router.get("/api/latest/config/soft_prompts_list", include_in_schema=False)
async def soft_prompts() -> Response:
    """There are no soft prompts."""
    return json_response({"values": []})


@router.get("/api/v1/config/soft_prompt")
@router.get("/api/latest/config/soft_prompt", include_in_schema=False)
async def soft_prompt() -> Response:
    """No soft prompt is in use."""
    return json_response({"value": ""})


def _state(http: Request) -> KoboldState:
    if not hasattr(http.app.state, "kobold"):
        http.app.state.kobold = KoboldState(service_of(http).engine.tokenizer)
    state: KoboldState = http.app.state.kobold
    return state


async def _named_exchange(http: Request) -> KoboldExchange | None:
    """Clients that have no genkey send no body. They get None, or one could read and stop another's answer."""
    body = await read_body(http) or b"{}"
    fields = await service_of(http).in_thread(len(body), lambda: checked(GenkeyFields, json_object(body)))
    return _state(http).by_genkey.get(fields.genkey)

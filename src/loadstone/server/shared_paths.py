"""The paths that several protocols use. The body's fields tell whose request it is."""

from fastapi import Request, Response

from loadstone.server import tgi
from loadstone.server.distserve import DistServeExchange, DistServeFields
from loadstone.server.exchange import Exchange, respond
from loadstone.server.openai import tokens
from loadstone.server.routing import Routes
from loadstone.server.service import Service
from loadstone.server.tgi.errors import error_body, status_of
from loadstone.server.wire import Json

router = Routes("Shared paths", error_body, status_of)


@router.takes("/generate", tgi.GenerateFields, DistServeFields)
async def generate(http: Request) -> Response:
    """Continue a text: TGI's route with `inputs`, and DistServe's with `prompt`."""

    def translate(service: Service, body: Json) -> Exchange:
        if body.get("inputs") is not None or body.get("prompt") is None:
            return tgi.generate(service, body)
        tokens.router.claim(http)  # DistServe has no shape of its own for errors.
        return DistServeExchange(service, body)

    return await respond(http, translate)


@router.takes("/tokenize", tokens.TokenizeFields, tgi.GenerateFields)
async def tokenize(http: Request) -> Response:
    """The tokens of a text or chat: TGI's route with `inputs`, and otherwise vLLM's."""

    def translate(service: Service, body: Json) -> Response:
        if body.get("inputs") is None:
            return tokens.tokenize(service, body)
        tgi.router.claim(http)
        return tgi.tokenize(service, body)

    tokens.router.claim(http)
    return await respond(http, translate)

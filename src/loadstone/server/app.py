"""Puts the protocols' routes together."""

import functools

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from loadstone.checkpoint import printable
from loadstone.errors import LoadstoneError
from loadstone.server import anthropic, cake, health, kobold, page, shared_paths, tgi
from loadstone.server.doorway import Doorway
from loadstone.server.failures import Failure, failure_of
from loadstone.server.openai import chat, completions, models, responses, tokens
from loadstone.server.openapi import openapi_of
from loadstone.server.routing import Routes, path_of
from loadstone.server.service import Service
from loadstone.server.wire import json_response

_MODULES = (chat, completions, responses, models, tokens, anthropic, tgi, shared_paths, kobold, cake, page, health)
_NOT_GENERATION = ("/embed", "/score", "/rerank", "/classify", "/pooling", "/audio/", "/image")


def create_app(service: Service, is_local: bool) -> FastAPI:
    protocols: list[Routes] = [module.router for module in _MODULES]
    owners = {
        (method, route.path): protocol
        for protocol in protocols
        for route in protocol.routes
        if isinstance(route, APIRoute)
        for method in (*(route.methods or ()), None)  # None is for a method that the path lacks.
    }

    def refuse(http: Request, failure: Failure) -> Response:
        owner = owners.get((http.method, path_of(http))) or owners.get((None, path_of(http)), chat.router)
        protocol: Routes = getattr(http.state, "protocol", owner)
        return protocol.error_response(failure)

    async def on_error(http: Request, error: Exception) -> Response:
        return refuse(
            http, _no_route(http, error) if isinstance(error, HTTPException) else failure_of(error, service.engine)
        )

    app = FastAPI(openapi_url=None)
    app.state.service = service
    for protocol in protocols:
        app.include_router(protocol)
    for kind in (LoadstoneError, HTTPException):
        app.add_exception_handler(kind, on_error)
    app.add_middleware(Doorway, service, is_local, refuse)
    spec = functools.cache(lambda: openapi_of(app, protocols, service.settings))
    app.add_api_route("/openapi.json", lambda: json_response(spec()), include_in_schema=False)
    return app


def _no_route(http: Request, error: HTTPException) -> Failure:
    path, fix = http.scope["path"], "OpenAI clients need a base URL that ends in /v1. /docs lists the routes."
    if allowed := (error.headers or {}).get("Allow"):
        fix = f"Use {allowed}."
    elif any(part in path for part in _NOT_GENERATION):
        fix = "This server only generates text."
    message = f"There is no route {http.method} {printable(path)}. {fix}"
    return Failure(error.status_code, message, headers=error.headers)

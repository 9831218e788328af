"""Puts the protocols' routes together."""

import importlib
import importlib.util

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from loadstone.errors import LoadstoneError
from loadstone.server.failures import failure_of
from loadstone.server.openai import chat
from loadstone.server.routing import Routes
from loadstone.server.service import Service

_PROTOCOLS = [
    *("openai.chat", "openai.completions", "openai.responses", "openai.models", "openai.tokens", "anthropic"),
    *("cake", "tgi", "distserve", "kobold", "shared_paths", "page", "health"),
]


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.service = service
    names = [f"loadstone.server.{name}" for name in _PROTOCOLS]
    modules = [importlib.import_module(name) for name in names if importlib.util.find_spec(name)]
    protocols: list[Routes] = [module.router for module in modules if hasattr(module, "router")]
    by_path = {getattr(route, "path", ""): protocol for protocol in protocols for route in protocol.routes}

    async def error_response(http: Request, error: Exception) -> Response:
        protocol = getattr(http.state, "protocol", None) or by_path.get(http.scope["path"], chat.router)
        return protocol.error_response(failure_of(error, http))

    for protocol in protocols:
        app.include_router(protocol)
    for kind in (LoadstoneError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    return app

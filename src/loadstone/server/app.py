"""Puts the protocols' routes together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from loadstone.errors import LoadstoneError
from loadstone.server import cake, health
from loadstone.server.failures import failure_of
from loadstone.server.openai import chat, completions, models
from loadstone.server.openai.errors import error_body
from loadstone.server.service import Service
from loadstone.server.wire import json_response


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.service = service
    for protocol in (chat, completions, models, cake, health):
        app.include_router(protocol.router)
    for kind in (LoadstoneError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(http: Request, error: Exception) -> Response:
    failure = failure_of(error, http)
    return json_response(error_body(failure), failure.status, failure.headers)

"""Tells a supervisor whether the engine still works."""

from http import HTTPStatus

from fastapi import Request, Response

from loadstone.server.failures import Failure
from loadstone.server.openai.errors import error_body
from loadstone.server.routing import Routes
from loadstone.server.service import service_of

router = Routes("Operations", error_body)


@router.get("/health")
async def health(http: Request) -> Response:
    if failure := service_of(http).engine.failure:
        raise Failure(HTTPStatus.SERVICE_UNAVAILABLE, str(failure))
    return Response()

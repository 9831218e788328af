"""Tells a supervisor whether the engine still works."""

from http import HTTPStatus

from fastapi import APIRouter, Request, Response

from loadstone.server.failures import Failure
from loadstone.server.service import service_of

router = APIRouter()


@router.get("/health")
async def health(http: Request) -> Response:
    if failure := service_of(http).engine.failure:
        raise Failure(HTTPStatus.SERVICE_UNAVAILABLE, str(failure))
    return Response()

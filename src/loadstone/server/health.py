"""Routes for supervisors and monitoring."""

from importlib.metadata import version as installed_version

from fastapi import Request, Response
from prometheus_client.exposition import choose_encoder

from loadstone.server.openai.errors import error_body
from loadstone.server.routing import Routes
from loadstone.server.service import service_of
from loadstone.server.wire import json_response

router = Routes("Operations", error_body)


@router.get("/health")
@router.get("/ping")
@router.post("/ping")
@router.head("/health", include_in_schema=False)
async def health(http: Request) -> Response:
    """An empty 200, or 503 once the engine has stopped or the server is shutting down."""
    service_of(http).require_working()
    return Response()


@router.get("/version")
async def version() -> Response:
    """Loadstone's version."""
    return json_response({"version": installed_version("loadstone")})


@router.get("/load")
async def load(http: Request) -> Response:
    """How many answers are running or waiting."""
    return json_response({"server_load": service_of(http).open_sequences})


@router.get("/metrics", response_class=Response)
async def metrics(http: Request) -> Response:
    """Prometheus metrics, under vLLM's names."""
    encode, media_type = choose_encoder(http.headers.get("accept", ""))
    return Response(encode(service_of(http).metrics.registry), media_type=media_type)

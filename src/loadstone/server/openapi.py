"""Describes the routes in OpenAPI's form."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from loadstone.server.routing import Routes
from loadstone.server.settings import ServerSettings
from loadstone.server.wire import Json

_ABOUT = "A null is the same as leaving a field out. Errors have the shape of the route's own protocol."
_REFUSED = {"4XX": {"description": "Refused. The message names the cause and the fix."}}


def openapi_of(app: FastAPI, protocols: Sequence[Routes], settings: ServerSettings) -> Json:
    """Handlers read their bodies themselves, so FastAPI knows of none."""
    servers: list[dict[str, str]] = [{"url": settings.root_path}] if settings.root_path else []
    spec = get_openapi(
        title="Loadstone", version=version("loadstone"), description=_ABOUT, routes=app.routes, servers=servers
    )
    bodies = {path: models for protocol in protocols for path, models in protocol.bodies.items() if models}
    models = dict.fromkeys(model for each in bodies.values() for model in each)
    references, shared = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    spec["components"] = {"schemas": shared.get("$defs", {})}
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            operation["responses"] = {
                "200": {"description": "The reply, or a stream if one was asked for."},
                **_REFUSED,
            }
        if path in bodies:
            forms = [references[model, "validation"] for model in bodies[path]]
            schema = forms[0] if len(forms) == 1 else {"anyOf": forms}
            operations["post"]["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    if settings.api_key:
        spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        spec["security"] = [{"key": []}]
    return spec

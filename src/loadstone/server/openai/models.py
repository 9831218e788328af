"""Lists the names under which the model is served."""

from fastapi import Request, Response

from loadstone.server.openai.errors import error_body
from loadstone.server.routing import Routes
from loadstone.server.service import Service, service_of
from loadstone.server.wire import Json, json_response

router = Routes("OpenAI", error_body)


@router.get("/v1/models")
async def models(http: Request) -> Response:
    service = service_of(http)
    return json_response({"object": "list", "data": [_card(service, name) for name in service.model_names]})


@router.get("/v1/models/{name:path}")
async def model(http: Request, name: str) -> Response:
    if not name:
        return await models(http)
    service = service_of(http)
    service.require_model(name)
    return json_response(_card(service, name))


def _card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "loadstone",
        "max_model_len": service.engine.max_model_len,
    }

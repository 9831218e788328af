"""Lists the names under which the model and its adapters are served."""

from fastapi import Request, Response

from loadstone.server.openai.errors import error_body
from loadstone.server.routing import Routes
from loadstone.server.service import Service, service_of
from loadstone.server.wire import Json, json_response

router = Routes("OpenAI", error_body)


@router.get("/v1/models")
async def models(http: Request) -> Response:
    """The served names, then the adapters."""
    service = service_of(http)
    names = [*service.model_names, *service.engine.requests.adapters]
    return json_response({"object": "list", "data": [_card(service, name) for name in names]})


@router.get("/v1/models/{name:path}")
async def model(http: Request, name: str) -> Response:
    """One served name or adapter."""
    if not name:
        return await models(http)
    service = service_of(http)
    service.require_model(name)
    return json_response(_card(service, name))


def _card(service: Service, name: str) -> Json:
    settings = service.engine.settings
    adapter = (settings.lora_modules or {}).get(name)
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "loadstone",
        "root": str(adapter or settings.model),
        "parent": service.model_name if adapter else None,
        "max_model_len": service.engine.max_model_len,
    }

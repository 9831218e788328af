"""cake's routes: OpenAI's chat under another path, whatever model is named, and where the layers run."""

import socket
import sys

import psutil
from fastapi import Request, Response

from loadstone.diagnosis.layers import StoredTensor
from loadstone.server.exchange import respond
from loadstone.server.openai.chat import ChatExchange, ChatFields
from loadstone.server.routing import Routes
from loadstone.server.service import Service, service_of
from loadstone.server.wire import Json, json_response

router = Routes("cake", lambda failure: {"error": str(failure)})


@router.takes("/api/v1/chat/completions", ChatFields)
async def chat_completions(http: Request) -> Response:
    """The next message of a chat. A `model` that is not an adapter's name means the model."""

    def translate(service: Service, body: Json) -> ChatExchange:
        named = body.get("model")
        names_adapter = isinstance(named, str) and named in service.engine.requests.adapters
        return ChatExchange(service, {**body, "model": named if names_adapter else None})

    return await respond(http, translate)


@router.get("/api/v1/topology")
def topology(http: Request) -> Response:
    """The model's layers, their tensors, and the machine that runs them."""
    service = service_of(http)
    details = {name: _layer_details(name, tensors) for name, tensors in service.layers.items()}
    return json_response(
        {
            "model": service.report.family,
            "model_id": service.model_name,
            "dtype": next(iter(service.report.tensor_types or ()), None),
            "num_layers": len(details),
            "memory_bytes": psutil.Process().memory_info().rss,
            "layer_size_bytes": sum(layer["total_bytes"] for layer in details.values()) // max(1, len(details)),
            "master": {
                "device": "cpu",
                "backend": "CPU",
                "layers": list(details),
                "vram_bytes": 0,
                "tflops": 0.0,
                "hostname": socket.gethostname(),
                "os": "macos" if sys.platform == "darwin" else sys.platform,
            },
            "workers": [],
            "layer_details": details,
        }
    )


def _layer_details(layer: str, tensors: list[StoredTensor]) -> Json:
    listed = [
        {"name": name, "short_name": name.removeprefix(f"{layer}."), "dtype": kind, "shape": shape, "size_bytes": size}
        for name, kind, shape, size in tensors
    ]
    return {"total_bytes": sum(tensor.nbytes for tensor in tensors), "tensors": listed}

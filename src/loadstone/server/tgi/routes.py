"""TGI's routes. /generate and /tokenize are mounted with the other paths that protocols share."""

from functools import partial
from importlib.metadata import version

from fastapi import Request, Response

from loadstone.server.exchange import respond
from loadstone.server.fields import checked
from loadstone.server.limits import MAX_SEQUENCES_PER_REQUEST
from loadstone.server.room import require_listable
from loadstone.server.routing import Routes
from loadstone.server.service import Service, service_of
from loadstone.server.tgi.errors import error_body, status_of
from loadstone.server.tgi.fields import GenerateFields, stated_limits
from loadstone.server.tgi.generating import TgiExchange
from loadstone.server.wire import Json, json_response
from loadstone.text.spans import token_spans

router = Routes("TGI", error_body, status_of)
_VERSION = version("loadstone")


def generate(service: Service, body: Json) -> TgiExchange:
    return TgiExchange(service, body, stream=False)


def tokenize(service: Service, body: Json) -> Response:
    text = checked(GenerateFields, body).inputs
    require_listable(len(text))
    spans, data = token_spans(service.engine.tokenizer, text), text.encode()
    return json_response(
        [{"id": each, "text": data[start:end].decode(), "start": start, "stop": end} for each, start, end in spans]
    )


@router.takes("/generate_stream", GenerateFields)
async def generate_stream(http: Request) -> Response:
    """Continue a text, with one event for each token."""
    return await respond(http, partial(TgiExchange, stream=True))


@router.takes("/", GenerateFields)
async def generate_as_inference_api(http: Request) -> Response:
    """Continue a text, as a stream or as a list of one result."""
    return await respond(http, partial(TgiExchange, stream=None))


@router.get("/info")
async def info(http: Request) -> Response:
    """The model's name and the server's limits."""
    service = service_of(http)
    return json_response(
        {
            "model_id": service.model_name,
            "model_sha": None,
            "model_pipeline_tag": f"text{'2text' if service.engine.requests.encoder_decoder else ''}-generation",
            "max_concurrent_requests": service.settings.max_concurrent_requests,
            **stated_limits(service),
            "max_client_batch_size": MAX_SEQUENCES_PER_REQUEST,
            "validation_workers": 1,
            "router": "loadstone",
            "version": _VERSION,
            "sha": None,
            "docker_label": None,
        }
    )

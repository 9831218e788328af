"""Creates, counts, retrieves and deletes responses."""

from functools import partial

from fastapi import Request, Response

from loadstone.errors import RequestError
from loadstone.server.exchange import respond
from loadstone.server.openai.responses.errors import error_body
from loadstone.server.openai.responses.exchange import count, translate
from loadstone.server.openai.responses.fields import ResponseFields
from loadstone.server.openai.responses.store import Store
from loadstone.server.routing import Routes
from loadstone.server.wire import json_response

router = Routes("OpenAI", error_body)


@router.takes("/v1/responses", ResponseFields)
async def create_response(http: Request) -> Response:
    """The model's response to some input items."""
    is_codex = any("codex" in http.headers.get(name, "").lower() for name in ("originator", "user-agent"))
    return await respond(http, partial(translate, _store(http), is_codex))


@router.takes("/v1/responses/input_tokens", ResponseFields)
async def count_input_tokens(http: Request) -> Response:
    """The length of a response's prompt, even if it does not fit the context."""
    return await respond(http, partial(count, _store(http)))


@router.get("/v1/responses/{response_id}")
async def retrieve_response(http: Request, response_id: str) -> Response:
    """A stored response."""
    response = _store(http).response(response_id, "response_id")
    if http.query_params.get("stream", "false").lower() != "false":
        raise RequestError("A stored response cannot be streamed again. Leave out stream.", "stream")
    return Response(response, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(http: Request, response_id: str) -> Response:
    """Forgets a stored response."""
    _store(http).delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


def _store(http: Request) -> Store:
    if not hasattr(http.app.state, "responses"):
        http.app.state.responses = Store()
    store: Store = http.app.state.responses
    return store

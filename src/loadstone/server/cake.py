"""cake's protocol: OpenAI's chat under another path, whatever model is named."""

from fastapi import Request, Response

from loadstone.server.exchange import respond
from loadstone.server.openai.chat import ChatExchange
from loadstone.server.openai.errors import error_body
from loadstone.server.routing import Routes

router = Routes("cake", error_body)


@router.post("/api/v1/chat/completions")
async def chat_completions(http: Request) -> Response:
    return await respond(http, lambda service, body: ChatExchange(service, {**body, "model": None}))

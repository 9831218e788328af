"""cake's protocol: OpenAI's chat under another path, whatever model is named."""

from fastapi import APIRouter, Request, Response

from loadstone.server.exchange import respond
from loadstone.server.openai.chat import ChatExchange

router = APIRouter()


@router.post("/api/v1/chat/completions")
async def chat_completions(http: Request) -> Response:
    return await respond(http, lambda service, body: ChatExchange(service, {**body, "model": None}))

"""OpenAI's Responses API."""

from loadstone.server.openai.responses.routes import router

__all__ = ["router"]

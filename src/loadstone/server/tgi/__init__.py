"""The REST routes of Hugging Face's Text Generation Inference."""

from loadstone.server.tgi.fields import GenerateFields
from loadstone.server.tgi.routes import generate, router, tokenize

__all__ = ["GenerateFields", "generate", "router", "tokenize"]

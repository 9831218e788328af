"""Anthropic's Messages API."""

from loadstone.server.anthropic.routes import router

__all__ = ["router"]

"""The HTTP server. Each wire protocol is a thin translation onto the same engine calls."""

from loadstone.server.address import bind
from loadstone.server.running import serve

__all__ = ["bind", "serve"]

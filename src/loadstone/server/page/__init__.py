"""The web page, and the API's reference page."""

from loadstone.server.page.routes import router

__all__ = ["router"]

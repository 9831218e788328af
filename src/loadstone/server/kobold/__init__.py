"""KoboldAI's routes, with KoboldCpp's additions, as Aphrodite serves them."""

from loadstone.server.kobold.routes import router

__all__ = ["router"]

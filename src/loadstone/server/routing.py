"""A protocol's routes, with the way in which it words an error."""

from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from loadstone.server.failures import Failure
from loadstone.server.wire import Json, json_response

Handler = TypeVar("Handler", bound=Callable[..., Any])


class Routes(APIRouter):
    def __init__(
        self, title: str, error_body: Callable[[Failure], Json], status_of: Callable[[Failure], int] | None = None
    ) -> None:
        super().__init__(tags=[title])
        self._error_body, self._status_of = error_body, status_of
        self.bodies: dict[str, tuple[type[BaseModel], ...]] = {}

    def takes(self, path: str, *bodies: type[BaseModel]) -> Callable[[Handler], Handler]:
        """A POST route. Its handler reads the body itself, off the event loop, so `bodies` are only for the docs."""
        self.bodies[path] = bodies
        return self.post(path)

    def error_response(self, failure: Failure) -> Response:
        status = self._status_of(failure) if self._status_of else failure.status
        return json_response(self._error_body(failure), status, failure.headers)

    def claim(self, http: Request) -> None:
        """On a path that protocols share: word this request's errors in this one's way."""
        http.state.protocol = self


def path_of(http: Request) -> str:
    """As the routes see it. A proxy may or may not have taken --root-path off."""
    path, root = str(http.scope["path"]), http.scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path

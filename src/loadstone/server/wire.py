"""JSON, and server-sent events, as bytes."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

Json = dict[str, Any]

# The output is ASCII, since some clients also split a stream's lines at Unicode's line separators.
_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":"))


def json_text(value: object) -> str:
    return _ENCODER.encode(value)


def json_response(body: Json | list[Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_ENCODER.encode(body), status, headers, media_type="application/json")


def event(data: Json, name: str | None = None) -> str:
    line = f"data: {_ENCODER.encode(data)}\n\n"
    return f"event: {name}\n{line}" if name else line

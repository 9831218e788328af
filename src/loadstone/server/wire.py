"""JSON, and server-sent events, as bytes."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

Json = dict[str, Any]

# The output is ASCII, since some clients also split a stream's lines at Unicode's line separators.
_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":"))
_PIECE = 256


def json_text(value: object) -> str:
    return _ENCODER.encode(value)


def json_response(body: Json | list[Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_in_pieces(body), status, headers, media_type="application/json")


def _in_pieces(value: object, levels: int = 4) -> str:
    """No other thread runs during one call of the encoder, which for a million log-probabilities is seconds."""
    if isinstance(value, list) and len(value) > _PIECE:
        pieces = (json_text(value[start : start + _PIECE])[1:-1] for start in range(0, len(value), _PIECE))
        return f"[{','.join(pieces)}]"
    if levels and isinstance(value, list):
        return f"[{','.join(_in_pieces(item, levels - 1) for item in value)}]"
    if levels and isinstance(value, dict):
        pieces = (f"{json_text(str(name))}:{_in_pieces(item, levels - 1)}" for name, item in value.items())
        return f"{{{','.join(pieces)}}}"
    return json_text(value)


def event(data: Json, name: str | None = None) -> str:
    line = f"data: {_ENCODER.encode(data)}\n\n"
    return f"event: {name}\n{line}" if name else line

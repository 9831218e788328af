"""Reads a request's body as a JSON object."""

import asyncio
import json
import math
from http import HTTPStatus
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from loadstone.errors import RequestError
from loadstone.server import limits
from loadstone.server.failures import Failure
from loadstone.server.limits import MAX_BODY_BYTES, MAX_JSON_BRACKETS, MAX_JSON_DEPTH
from loadstone.server.wire import Json

_TOO_DEEP = f"The body is nested more than {MAX_JSON_DEPTH} levels deep. Flatten it."
_CONTAINERS = (dict, list)


async def read_body(http: Request) -> bytes:
    _require_json_from_browsers(http)
    _require_small(int(http.headers.get("content-length", 0)))
    body, chunks = bytearray(), http.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks), limits.MAX_STALL_SECONDS):
            body += chunk
            _require_small(len(body))
    except ClientDisconnect:
        raise RequestError("The connection closed before the body was complete.") from None
    except TimeoutError:
        message = f"No more of the body came for {limits.MAX_STALL_SECONDS:g} seconds. Check its Content-Length."
        raise Failure(HTTPStatus.REQUEST_TIMEOUT, message, headers={"Connection": "close"}) from None
    return bytes(body)


def json_object(body: bytes) -> Json:
    if body.count(b"[") + body.count(b"{") > MAX_JSON_BRACKETS:
        raise RequestError(f"The body has more than {MAX_JSON_BRACKETS:,} of [ and {{ together. Send less at a time.")
    try:
        value = json.loads(body, parse_constant=_finite, parse_float=_finite, parse_int=_whole)
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON ({error}). Send one JSON object, in UTF-8.") from None
    if not isinstance(value, dict):
        raise RequestError("The body is not a JSON object. Send the request's fields inside { and }.")
    _require_shallow(value)
    return value


def _require_small(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB. Send less at a time."
        raise Failure(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def _require_json_from_browsers(http: Request) -> None:
    """Any web page can post a form or plain text to any server, but JSON only to one that consents.

    Browsers name an Origin in every POST. Other clients do not, so `curl -d` needs no header.
    """
    media_type = http.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in http.headers and media_type != "application/json":
        message = "A request from a web page must have the header Content-Type: application/json. Add it."
        raise Failure(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)


def _whole(text: str) -> int:
    """Being Python's code, this lets other threads run in the middle of a long list of token ids."""
    return int(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


def _require_shallow(body: Json) -> None:
    level: list[Any] = [body]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, _CONTAINERS)]
    if level:
        raise RequestError(_TOO_DEEP)

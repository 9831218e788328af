"""Decides who may use the server: holders of a key, and on a keyless loopback server no other site's page."""

import ipaddress
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import urlsplit

from fastapi import Request

from loadstone.server.failures import Failure
from loadstone.server.routing import path_of
from loadstone.server.service import Service
from loadstone.server.settings import ServerSettings

_OPEN_TO_GET = frozenset({"/", "/health", "/ping", "/version", "/metrics", "/docs", "/openapi.json", "/favicon.ico"})


def require_key(http: Request, service: Service) -> None:
    path = path_of(http)
    if path == "/ping" or (
        http.method in ("GET", "HEAD") and (path in _OPEN_TO_GET or path.startswith("/page/static/"))
    ):
        return
    offered = offered_keys(http.headers)
    if not any(map(service.admits_key, offered)):
        cause = "The API key is not one of this server's." if any(offered) else "This server needs an API key."
        message = f"{cause} Send the one that it was started with, as the header Authorization: Bearer KEY."
        raise Failure(HTTPStatus.UNAUTHORIZED, message, headers={"WWW-Authenticate": "Bearer"})


def offered_keys(headers: Mapping[str, str]) -> tuple[str | None, str | None]:
    """From HTTP's headers, or gRPC's metadata."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None, headers.get("x-api-key")


def require_own_site(http: Request, settings: ServerSettings) -> None:
    """Any page in the user's browser can send to loopback, and under a name of its own it can read the reply too."""
    host, origin = http.headers.get("host"), http.headers.get("origin")
    # An address cannot be pointed somewhere else, as a name can.
    if host is not None and not (_address(name := _host_name(f"//{host}")) or _is_own(name, settings)):
        raise Failure(
            HTTPStatus.FORBIDDEN,
            f"This server has no key, so it does not answer to the name {name!r:.100}, which could be another site's. "
            "To admit a proxy, pass its name to --allowed-hosts, or set --api-key.",
        )
    if origin is not None and not admits_origin(origin, settings):
        raise Failure(
            HTTPStatus.FORBIDDEN,
            f"This server has no key, so it does not answer pages from {origin!r:.100}. Admit them with "
            "--allowed-origins, admit a proxy in front of the server with --allowed-hosts, or set --api-key.",
        )


def admits_origin(origin: str, settings: ServerSettings) -> bool:
    listed = settings.allowed_origins or ()
    return "*" in listed or origin in listed or _is_own(_host_name(origin), settings, wildcard=False)


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address is not None and (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_own(name: str, settings: ServerSettings, wildcard: bool = True) -> bool:
    if name == "localhost" or name.endswith(".localhost") or is_loopback(name):
        return True
    allowed = {_host_name(each if "//" in each else f"//{each}") for each in settings.allowed_hosts}
    allowed |= set() if _address(settings.host) else {settings.host.lower()}
    return (wildcard and "*" in allowed) or (name not in ("", "*") and name in allowed)


def _host_name(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None

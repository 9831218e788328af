"""Reasoning in the opaque field that clients hand back unread. It is encoded, not encrypted."""

import base64

_MARK = "loadstone:"


def sealed(reasoning: str) -> str:
    return _MARK + base64.b64encode(reasoning.encode()).decode()


def unsealed(field: str) -> str:
    """Empty for what another server has sealed."""
    try:
        return base64.b64decode(field.removeprefix(_MARK)).decode() if field.startswith(_MARK) else ""
    except ValueError:
        return ""

"""Everything that can be set about serving. Every command that starts a server fills in this one object."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from loadstone.checks import Rule, number, whole
from loadstone.errors import SettingsError


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    uds: str | None = None
    """A Unix socket to listen on, in place of the host and port."""
    root_path: str = ""
    grpc_port: int | None = None
    """Where TGIS's service listens, on the same host."""
    grpc_is_optional: bool = False
    """Whether to go on with a warning if grpcio is not installed."""

    served_model_name: Sequence[str] = ()
    """Replies give the first. By default, the model as it was named."""
    any_model_name: bool = False
    """Whether a name that is not known means the model."""

    api_key: Sequence[str] = field(default=(), repr=False)
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    """Of clients' certificates: 0 none, 1 optional, 2 required."""
    allowed_origins: Sequence[str] | None = None
    """None admits all, unless the server has no key and listens on loopback."""
    allowed_hosts: Sequence[str] = ()
    """Names for the Host header of such a server, beside its own."""
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False

    max_concurrent_requests: int = 2048
    """Answers running or waiting."""
    shutdown_timeout: float = 300
    """How many seconds open requests get to finish after SIGTERM."""
    access_log: bool = True
    enable_log_requests: bool = False
    """Whether prompts are logged."""
    max_log_len: int | None = None
    metrics_prefix: str = "vllm"

    request_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for SamplingParams, over the model's defaults and under a request's own fields."""
    system_prompt: str | None = None
    """For chats that bring no system message."""
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trust_request_chat_template: bool = False
    tool_call_parser: str = "auto"
    response_role: str = "assistant"
    return_tokens_as_token_ids: bool = False

    # Of TGI's routes and TGIS's service. None leaves only the server's general limit.
    max_input_tokens: int | None = None
    max_new_tokens: int | None = None
    max_best_of: int | None = None
    max_stop_sequences: int | None = None
    max_top_n_tokens: int | None = None
    output_special_tokens: bool = False
    default_include_stop_seqs: bool = True

    def __post_init__(self) -> None:
        # An empty key is what an unset shell variable leaves, and would admit everyone.
        if not all(re.fullmatch(r"[!-~]([ -~]*[!-~])?", key) for key in self.api_key):
            raise SettingsError("An API key must be printable ASCII, not empty and without spaces at its ends.")
        if self.allowed_origins is not None:  # As a browser writes them.
            origins = [origin.strip().rstrip("/").lower() for origin in self.allowed_origins]
            object.__setattr__(self, "allowed_origins", origins)
        if self.root_path:
            object.__setattr__(self, "root_path", f"/{self.root_path.strip('/')}".rstrip("/"))
        if self.grpc_port == self.port != 0 and not self.uds:
            raise SettingsError(f"grpc_port must differ from the HTTP port, but both are {self.port}.")
        if faults := [fault for name, rule in _RULES.items() if (fault := rule.fault(name, getattr(self, name)))]:
            raise SettingsError("\n".join(faults))


_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_RULES: dict[str, Rule] = {
    "port": whole(0, 65535),
    "grpc_port": whole(0, 65535).or_none(),
    "ssl_cert_reqs": whole(0, 2),
    "max_concurrent_requests": whole(1),
    "shutdown_timeout": number(0),
    "max_log_len": whole(0).or_none(),
    "metrics_prefix": Rule("ASCII letters, digits and _, from a letter", lambda name: bool(_NAME.fullmatch(name))),
    "max_input_tokens": whole(1).or_none(),
    "max_new_tokens": whole(1).or_none(),
    "max_best_of": whole(1).or_none(),
    "max_stop_sequences": whole(0).or_none(),
    "max_top_n_tokens": whole(0).or_none(),
}

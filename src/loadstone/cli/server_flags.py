"""Flags for the fields of ServerSettings, in vLLM's spelling where it has one."""

from loadstone.cli.command import Flag
from loadstone.cli.values import chained, json_object, list_or_word, number, whole_number
from loadstone.server.settings import ServerSettings as Usual


def _list(name: str, metavar: str, help: str) -> Flag:
    return Flag(name, metavar, help, list_or_word, many=True, join=chained)


SERVER_SECTIONS = {
    "address": [
        Flag("--host", "ADDRESS", f"where to listen (default: {Usual.host}, which only this machine can reach)"),
        Flag("--port", "N", f"0 picks a free one (default: {Usual.port})", whole_number),
        Flag("--uds", "PATH", "listen on this Unix socket instead"),
        Flag("--root-path", "PATH", "the prefix under which a proxy shows the server"),
        Flag("--grpc-port", "N", "also serve TGIS's gRPC service, on this port", whole_number),
    ],
    "names": [
        Flag("--served-model-name", "NAME", "what clients call the model (default: MODEL)", many=True),
        Flag("--any-model-name", None, "take an unknown name to mean the model (default: no)"),
    ],
    "access": [
        Flag("--api-key", "KEY", "ask for one of these keys (default: $VLLM_API_KEY, or none)", many=True),
        Flag("--ssl-keyfile", "FILE", "serve HTTPS with this private key"),
        Flag("--ssl-certfile", "FILE", "and this certificate"),
        Flag("--ssl-ca-certs", "FILE", "the authorities for clients' certificates"),
        Flag("--ssl-cert-reqs", "0|1|2", "clients' certificates: none (the default), optional, required", whole_number),
        _list("--allowed-origins", "ORIGIN", "sites whose pages may call (default: all, or none if local and keyless)"),
        _list("--allowed-hosts", "NAME", "other names for a local, keyless server, such as a proxy's"),
        _list("--allowed-methods", "METHOD", "what those pages may send (default: all)"),
        _list("--allowed-headers", "NAME", "and with which headers (default: all)"),
        Flag("--allow-credentials", None, "let them send cookies (default: no)"),
    ],
    "requests": [
        Flag("--request-defaults", "JSON", "sampling settings for requests that leave them out", json_object),
        Flag("--system-prompt", "TEXT", "for chats that bring none"),
        Flag("--default-chat-template-kwargs", "JSON", "variables for the chat template", json_object),
        Flag("--trust-request-chat-template", None, "let a request bring its own template (default: no)"),
        Flag("--tool-call-parser", "NAME", "how the model writes tool calls (default: auto, from the template)"),
        Flag("--response-role", "ROLE", f"the role that replies give (default: {Usual.response_role})"),
        Flag("--return-tokens-as-token-ids", None, "name tokens as token_id:N in log-probabilities (default: no)"),
        Flag(
            "--max-concurrent-requests",
            "N",
            f"most answers running or waiting (default: {Usual.max_concurrent_requests})",
            whole_number,
            aliases=["--max-num-queued-reqs"],
        ),
    ],
    "operations": [
        Flag(
            "--shutdown-timeout",
            "SECONDS",
            f"how long open requests may go on after SIGTERM (default: {Usual.shutdown_timeout})",
            number,
        ),
        Flag("--access-log", None, "log each request (default: yes)", opposites=["--disable-uvicorn-access-log"]),
        Flag("--enable-log-requests", None, "log prompts too (default: no)", opposites=["--disable-log-requests"]),
        Flag("--max-log-len", "N", "cut logged prompts here", whole_number),
        Flag("--metrics-prefix", "NAME", f"what the names of metrics start with (default: {Usual.metrics_prefix})"),
    ],
    "TGI's routes and TGIS's service": [
        Flag("--max-input-tokens", "N", "the longest prompt", whole_number, aliases=["--max-input-length"]),
        Flag("--max-new-tokens", "N", "the longest answer", whole_number),
        Flag("--max-best-of", "N", "the largest best_of", whole_number),
        Flag("--max-stop-sequences", "N", "the most stop strings", whole_number),
        Flag("--max-top-n-tokens", "N", "the most alternatives per token", whole_number),
        Flag("--output-special-tokens", None, "keep special tokens in TGIS's text (default: no)"),
        Flag("--default-include-stop-seqs", None, "keep the stop string in TGIS's text (default: yes)"),
    ],
}

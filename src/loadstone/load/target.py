"""The server under load.

The client is the standard library's, which costs the least for each token. It follows no redirect and uses no proxy,
so the key goes only where the URL says.
"""

import contextlib
import json
import ssl
import time
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import SplitResult, quote, urlsplit

from loadstone.checkpoint import printable
from loadstone.errors import LoadstoneError, SettingsError
from loadstone.load.settings import LoadSettings
from loadstone.load.stream import BadAnswer, Record, explanation, read_answer
from loadstone.load.workload import WARM_UP, Job

_MAX_READ = 1 << 24
_CHECK_THE_URL = "Check the URL, and that the server has started."


class _Refused(BadAnswer):
    def __init__(self, reply: HTTPResponse) -> None:
        super().__init__(f"HTTP {reply.status}: {explanation(reply.read(_MAX_READ)) or printable(reply.reason)}")
        self.status = reply.status


class Target:
    """Making one sends a short request, which warms the server up and finds a wrong URL, key or model."""

    def __init__(self, settings: LoadSettings) -> None:
        self._settings, self._url = settings, _base_url(settings.url)
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        self._headers = {"Content-Type": "application/json"}
        if settings.api_key:
            self._headers["Authorization"] = f"Bearer {settings.api_key}"
        self._route = "/chat/completions" if settings.chat else "/completions"
        self.url = self._url.geturl() + self._route
        self.model = settings.model or self._first_model()
        with self._explained(self._route, "Check the URL, --model and --chat."):
            self._stream(WARM_UP, Record(0, WARM_UP.max_tokens))

    def ask(self, job: Job, record: Record) -> None:
        try:
            self._stream(job, record)
        except BadAnswer as error:
            record.failure, record.ended = str(error), time.perf_counter()

    def _first_model(self) -> str:
        fix = "Check the URL, or name the model with --model."
        with self._explained("/models", fix), self._reply("/models") as reply:
            try:
                return str(json.loads(reply.read(_MAX_READ))["data"][0]["id"])
            except (ValueError, TypeError, LookupError, RecursionError):
                raise BadAnswer("The reply lists no model.") from None

    def _stream(self, job: Job, record: Record) -> None:
        body = {
            "model": self.model,
            **(
                {"messages": [{"role": "user", "content": job.prompt}]}
                if self._settings.chat
                else {"prompt": job.prompt}
            ),
            "max_tokens": job.max_tokens,
            "temperature": self._settings.temperature,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with self._reply(self._route, json.dumps(body).encode()) as reply:
            if (kind := reply.headers.get_content_type()) != "text/event-stream":
                raise BadAnswer(f"The reply is {printable(kind)}, and not a stream of events.")
            read_answer(iter(partial(reply.readline, _MAX_READ), b""), record)

    @contextlib.contextmanager
    def _reply(self, route: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        url, timeout = self._url, self._settings.timeout
        connect = partial(HTTPSConnection, context=self._tls) if self._tls else HTTPConnection
        try:
            with contextlib.closing(connect(url.netloc, timeout=timeout)) as connection:
                connection.request("POST" if body else "GET", url.path + route, body, self._headers)
                with connection.getresponse() as reply:
                    if reply.status != HTTPStatus.OK:
                        raise _Refused(reply)
                    yield reply
        except TimeoutError as error:
            raise BadAnswer(f"The server was silent for {timeout:g} s, which is the --timeout.") from error
        except (OSError, HTTPException, UnicodeError) as error:
            raise BadAnswer(
                f"The connection failed: {printable(getattr(error, 'strerror', None) or error)}."
            ) from error

    @contextlib.contextmanager
    def _explained(self, route: str, fix: str) -> Iterator[None]:
        try:
            yield
        except BadAnswer as error:
            if isinstance(error, _Refused) and error.status == HTTPStatus.UNAUTHORIZED:
                fix = "Check --api-key." if self._settings.api_key else "Give the server's key with --api-key."
            elif isinstance(error.__cause__, ssl.SSLCertVerificationError):
                fix = "To trust a certificate of your own, put its file's name in SSL_CERT_FILE."
            elif error.__cause__:
                fix = _CHECK_THE_URL
            raise LoadstoneError(f"Cannot use {self._url.geturl()}{route}.\n  {error}\n  {fix}") from error


def _base_url(text: str) -> SplitResult:
    """Takes the server's address, an OpenAI client's base URL, or a whole route."""
    text = text.strip()
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        is_good = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_good = False
    if is_good and (url.username is not None or url.query):
        raise SettingsError("The URL cannot hold a user, a password or a query. Give a key with --api-key.")
    if not is_good:
        raise SettingsError(f"{text!r:.200} is not a server's URL. Give one such as http://127.0.0.1:8000.")
    path = url.path.rstrip("/")
    if path.endswith("/completions"):
        path = path.removesuffix("/completions").removesuffix("/chat")
    elif not path.endswith("/v1"):
        path += "/v1"
    return url._replace(path=quote(path, safe="/%:@", errors="surrogateescape"), fragment="")

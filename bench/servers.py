"""Starts a server on loopback for as long as a measurement takes."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping

import httpx

from loadstone.load.running import Run, run_load
from loadstone.load.settings import LoadSettings


@contextlib.contextmanager
def server(*command: str) -> Iterator[str]:
    """The URL of a program that takes --host and --port, once its /health says that it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", (*command, "--host", "127.0.0.1", "--port", str(port))
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not _is_ready(url):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(log.read())
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def loadstone_server(*words: str) -> contextlib.AbstractContextManager[str]:
    return server(sys.executable, "-m", "loadstone", "serve", "--backend=native", *words)


def _is_ready(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def rivals(model: str, flags: Mapping[str, str], *common: str) -> Iterator[dict[str, str]]:
    """The URLs of several servers of one model, which can then take turns. None reuses an earlier turn's prompts."""
    with contextlib.ExitStack() as stack:
        lines = {name: (model, *words.split(), *common, "--no-enable-prefix-caching") for name, words in flags.items()}
        yield {name: stack.enter_context(loadstone_server(*line)) for name, line in lines.items()}


def answered(settings: LoadSettings) -> Run:
    """A figure must not be made from only those requests that went well."""
    run = run_load(settings)
    if len(run.answered) < settings.requests:
        raise SystemExit(next((record.failure for record in run.records if record.failure), "Interrupted."))
    return run

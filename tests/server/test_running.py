import contextlib
import json
import logging
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from loadstone.errors import SettingsError
from loadstone.server.address import authority, bind, bind_file, listen
from tests.server.harness import CHAT, HELLO, PATIENCE, raw_post, serving

# Its steps are slow, so that a request is still open when the signal comes.
PROGRAM = """
import contextlib, json, logging, sys, time
from loadstone.engine.executor import LocalExecutor
from loadstone.engine.settings import EngineSettings
from loadstone.progress import no_progress
from loadstone.server.running import serve
from loadstone.server.settings import ServerSettings

submit = LocalExecutor.submit
LocalExecutor.submit = lambda *step: time.sleep(0.05) or submit(*step)
logging.basicConfig(format="%(message)s")
logging.getLogger("loadstone.server").setLevel("INFO")
settings = ServerSettings(port=0, access_log=False, served_model_name=["tiny"], **json.loads(sys.argv[2]))
serve(EngineSettings(model=sys.argv[1], threads=1), settings, contextlib.nullcontext(no_progress))
"""


def test_a_bound_socket_refuses_clients_until_it_listens():
    with bind("localhost", 0) as sock:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(sock.getsockname())
        listen(sock)
        socket.create_connection(sock.getsockname()).close()


def test_a_busy_port_is_refused_with_the_fix():
    with bind("127.0.0.1", 0) as first:
        port = first.getsockname()[1]
        with bind("127.0.0.1", port) as started_together:
            listen(first)
            with pytest.raises(SettingsError, match=f"127.0.0.1:{port}.*--port"):
                listen(started_together)
        with pytest.raises(SettingsError, match=f"127.0.0.1:{port}.*--port"):
            bind("127.0.0.1", port)


@pytest.mark.parametrize(("host", "port", "said"), [("a..b", 0, "--host"), ("127.0.0.1", 70000, "0 to 65535")])
def test_a_bad_address_is_refused(host, port, said):
    with pytest.raises(SettingsError, match=said):
        bind(host, port)


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This machine has no IPv6 loopback.")
    with bind("[::1]", 0) as sock:
        assert authority(sock.getsockname()[0], 80) == "[::1]:80"


def test_only_an_address_beyond_loopback_is_warned_of(tiny_folder, monkeypatch, caplog):
    with serving(tiny_folder):
        assert not caplog.records
    real = socket.socket.getsockname
    monkeypatch.setattr(socket.socket, "getsockname", lambda sock: ("0.0.0.0", real(sock)[1]))
    with serving(tiny_folder) as served:
        served.web.get("/health")
    with serving(tiny_folder, server={"api_key": ["secret"]}):
        pass
    assert [(record.levelno, "no key" in record.message) for record in caplog.records] == [(logging.WARNING, True)]


@contextlib.contextmanager
def streaming(folder, max_tokens, **settings):
    """A server's process, the lines left of a stream that has begun, and its port. Another client has stalled."""
    command = [sys.executable, "-c", PROGRAM, folder, json.dumps(settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said, url = server.stderr.readline().strip().split(" at ")
            assert said == "Serving tiny"
            body, port = (
                {"messages": HELLO, "stream": True, "ignore_eos": True, "max_tokens": max_tokens},
                httpx.URL(url).port,
            )
            with (
                socket.create_connection(("127.0.0.1", port)) as stalled,
                httpx.stream("POST", url + CHAT, json=body, timeout=PATIENCE, trust_env=False) as reply,
            ):
                stalled.sendall(raw_post(CHAT, body)[:-5])
                lines = (line for line in reply.iter_lines() if line.startswith("data"))
                next(lines), next(lines)
                yield server, lines, port
                assert server.wait(PATIENCE) == 0
            assert "Traceback" not in server.stderr.read()
        finally:
            server.kill()


def test_sigterm_lets_open_requests_finish_and_takes_no_more(tiny_folder):
    with streaming(tiny_folder, 40) as (server, lines, port):
        server.send_signal(signal.SIGTERM)
        assert "Finishing 1 open" in server.stderr.readline()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        *_, last, done = lines
        assert '"finish_reason":"length"' in last and done == "data: [DONE]"


@pytest.mark.parametrize("ending", ["Ctrl-C", "second SIGTERM", "timeout"])
def test_a_server_that_cannot_wait_tells_open_requests(tiny_folder, ending):
    with streaming(tiny_folder, None, shutdown_timeout=0.2 if ending == "timeout" else 300) as (server, lines, _):
        server.send_signal(signal.SIGINT if ending == "Ctrl-C" else signal.SIGTERM)
        if ending == "second SIGTERM":
            server.stderr.readline()
            server.send_signal(signal.SIGTERM)
        *_, error, done = lines
        assert "shut down" in error and done == "data: [DONE]"


def test_sigterm_while_loading_leaves_no_socket_file():
    loading = (
        "import os; from loadstone.server import running; running.load_service = lambda *_: os.kill(os.getpid(), 15)"
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = json.dumps({"uds": f"{folder}/socket"})
        subprocess.run([sys.executable, "-c", loading + PROGRAM, "m", settings], check=True, timeout=PATIENCE)
        assert not list(Path(folder).iterdir())


def test_a_unix_socket_answers_and_its_file_is_removed(tiny_folder):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths can be too long for a socket.
        path = Path(folder, "socket")
        command = [sys.executable, "-c", PROGRAM, tiny_folder, json.dumps({"uds": str(path)})]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr.readline() == f"Serving tiny at unix:{path}\n"
                with httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), trust_env=False) as client:
                    assert client.post(f"http://proxy{CHAT}", json={"messages": HELLO, "max_tokens": 1}).is_success
                with pytest.raises(SettingsError, match="--uds"), bind_file(str(path)):
                    pass
            finally:
                server.terminate()
        assert server.returncode == 0 and not path.exists()

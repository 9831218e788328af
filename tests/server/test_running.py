import logging
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from loadstone.errors import SettingsError
from loadstone.server.address import bind
from loadstone.server.address import authority, listen
from tests.server.harness import CHAT, HELLO, PATIENCE, raw_post, serving

# Its steps are slow, so that a request is still open when the signal comes.
PROGRAM = """
import logging, sys, time
from loadstone.engine.loading import load_engine
from loadstone.engine.settings import EngineSettings
from loadstone.server import bind, serve

engine = load_engine(EngineSettings(model=sys.argv[1], threads=1))
submit = engine._executor.submit
engine._executor.submit = lambda *step: time.sleep(0.1) or submit(*step)
logging.basicConfig(level="INFO", format="%(message)s")
serve(engine, bind("127.0.0.1", 0), ["tiny"])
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
    assert [(record.levelno, "no key" in record.message) for record in caplog.records] == [(logging.WARNING, True)]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_server_cleanly_and_open_requests_are_told(tiny_folder, ending):
    with subprocess.Popen([sys.executable, "-c", PROGRAM, tiny_folder], stderr=subprocess.PIPE, text=True) as server:
        try:
            said, url = server.stderr.readline().strip().split(" at ")
            assert said == "Serving tiny"
            body = {"messages": HELLO, "stream": True, "ignore_eos": True}
            with (
                socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as stalled,
                httpx.stream("POST", url + CHAT, json=body, timeout=PATIENCE, trust_env=False) as reply,
            ):
                stalled.sendall(raw_post(CHAT, body)[:-5])
                lines = filter(None, reply.iter_lines())
                next(lines), next(lines)
                server.send_signal(ending)
                *_, error, done = lines
                assert "shut down" in error and done == "data: [DONE]"
                assert server.wait(PATIENCE) == 0
            assert server.stderr.read() == ""
        finally:
            server.kill()

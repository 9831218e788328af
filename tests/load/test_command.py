"""`loadstone bench`, over real sockets."""

import json
import signal
import socket
import ssl
import subprocess
import threading
from xml.etree import ElementTree

import pytest
import trustme

from loadstone.cli.bench import main
from loadstone.errors import LoadstoneError
from tests.cli.harness import COMMAND, PATIENCE
from tests.load.mock_server import answer, mock_server
from tests.server.harness import NAME, serving, wait_until

SMALL = ["--requests", "6", "--prompt-tokens", "10", "--output-tokens", "8"]


@pytest.fixture
def bench(capfd):
    def run(url, *flags, status=0):
        assert main([url, *SMALL, "--json", *flags]) == status
        return json.loads(capfd.readouterr().out)

    return run


@pytest.mark.parametrize(("path", "flags"), [("", []), ("/v1/", ["--chat"]), ("/v1/completions", ["--rate", "500"])])
def test_counts_are_the_servers(bench, path, flags):
    with mock_server(key="secret") as server:
        report = bench(server.url + path, "--api-key", "secret", *flags)
    prompts = [body.get("prompt") or body["messages"][0]["content"] for body in server.bodies]
    assert (report["completed"], report["failed"], report["notes"]) == (6, 0, [])
    assert report["prompt_tokens"] == sum(len(prompt.split()) for prompt in prompts)
    assert report["output_tokens"] == sum(body["max_tokens"] for body in server.bodies)
    assert all(body["ignore_eos"] for body in server.bodies) and "secret" not in json.dumps(report)


@pytest.mark.parametrize("flags", [[], ["--rate", "1e9"]])
def test_so_many_clients_are_busy_and_no_more(bench, flags):
    together, slots = threading.Barrier(3), threading.Semaphore(3)

    def in_threes(body):
        if not slots.acquire(blocking=False):
            return 429, {}
        together.wait(PATIENCE)
        slots.release()
        return answer(body)

    with mock_server(in_threes) as server:
        report = bench(server.url, "--clients", "3", *flags)
    assert report["completed"] == 6
    assert any("waited" in note for note in report["notes"]) == bool(flags)


def test_failures_are_counted_and_drawn(capfd, tmp_path):
    def unreliable(body):
        turn = len(server.bodies) % 3
        return [answer(body), (429, {"error": {"message": "Too many."}}), list(answer(body))[:2]][turn]

    with mock_server(unreliable, model="<script>&") as server:
        assert main([server.url, *SMALL, "--clients", "1", "--plot", str(tmp_path / "run.svg")]) == 1
    table = capfd.readouterr().out
    assert "2 completed and 4 failed" in table and "2 failed: HTTP 429: Too many." in table
    assert "2 failed: The stream ended before the answer did." in table
    assert [path.name for path in tmp_path.iterdir()] == ["run.svg"]
    plot = ElementTree.parse(tmp_path / "run.svg").getroot()
    assert plot.find("{*}title").text == "<script>&"
    assert plot.find(".//{*}path[@class='bad']").get("d").count("L") == 4


def test_a_run_in_which_everything_fails_is_still_reported(bench, tmp_path):
    with mock_server(lambda body: (200, {})) as server:
        report = bench(server.url, "--plot", str(tmp_path / "run.svg"), status=1)
    assert report["failures"] == {"The reply is application/json, and not a stream of events.": 6}
    assert report["ttft_ms"] is None and "nan" not in (tmp_path / "run.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("URL", "Give the server's key with --api-key"),
        ("URL --api-key wrong", "Check --api-key"),
        ("URL --api-key é", "not ASCII"),
        ("URL --api-key secret --model other", "There is no other"),
        ("URL/wrong --api-key secret", "/wrong/v1/models.\n  HTTP 404: Not Found\n  Check the URL"),
        ("CLOSED", "refused.\n  Check the URL, and that the server has started"),
        ("SILENT --timeout 0.05", "silent for 0.05 s"),
        ("ftp://127.0.0.1", "not a server's URL"),
        ("127.0.0.1:port", "not a server's URL"),
        ("URL?key=secret", "cannot hold"),
        ("URL --rate nan --clients 0", "--rate must be .*\n--clients must be"),
        ("URL --plot run.png", "must end in .svg"),
        ("URL --plot no/such/run.svg", "Cannot write no/such/run.svg"),
    ],
)
def test_mistakes_are_explained_before_any_load(words, message):
    with mock_server(key="secret") as server, socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as mute:
        closed.bind(("127.0.0.1", 0))
        for name, sock in {"URL": server.socket, "CLOSED": closed, "SILENT": mute}.items():
            words = words.replace(name, f"127.0.0.1:{sock.getsockname()[1]}")
        with pytest.raises(LoadstoneError, match=message):
            main(words.split())
    assert not server.bodies


def test_a_certificate_must_be_trusted(bench, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with mock_server(tls=tls) as server, authority.cert_pem.tempfile() as certificate:
        with pytest.raises(LoadstoneError, match="SSL_CERT_FILE"):
            bench(server.url)
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        assert bench(server.url)["completed"] == 6


def test_ctrl_c_reports_what_had_ended():
    released = threading.Event()

    def stalling(body):
        if len(server.bodies) > 2:
            released.wait()
        return answer(body)

    with mock_server(stalling) as server:
        words = [*COMMAND, "bench", server.url, *SMALL, "--clients", "1", "--json"]
        with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
            try:
                wait_until(lambda: len(server.bodies) == 3)
                process.send_signal(signal.SIGINT)
                report = json.loads(process.communicate(timeout=PATIENCE)[0])
            finally:
                released.set()
    assert (process.returncode, report["interrupted"], report["completed"], report["failed"]) == (130, True, 2, 0)


def test_against_our_own_server(bench, tiny_folder):
    with serving(tiny_folder) as served:
        for flags in ([], ["--chat"]):
            report = bench(served.url, "--spread", "0", *flags)
            assert (report["settings"]["model"], report["completed"], report["output_tokens"]) == (NAME, 6, 48)
            assert report["prompt_tokens"] >= 60 and (flags or report["cached_tokens"] == 0)

import os
import subprocess
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from loadstone import LLM
from tests.checkpoint.mock_hub import Hub
from tests.cli.harness import COMMAND, PATIENCE, write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def llm(model):
    return LLM(model, max_model_len=1024, threads=1)


@pytest.fixture
def start():
    """Starts a command with a pipe on each stream, and ends it after the test."""
    started = []

    def start(*words, env=None):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        started.append(subprocess.Popen([*COMMAND, *words], env={**os.environ, **(env or {})}, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


class StallingHub(Hub):
    def do_GET(self):
        if self.path.endswith(".safetensors") and self.server.stalls:
            self.server.stalled.set()
            self.server.released.wait(PATIENCE)
        else:
            super().do_GET()


@pytest.fixture
def hub(model, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), StallingHub) as server:
        server.folder, server.sent, server.gated, server.listing = Path(model), [], False, None
        server.stalls, server.stalled, server.released = False, threading.Event(), threading.Event()
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        server.env |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.released.set()
        server.shutdown()

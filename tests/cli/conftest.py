import os
import subprocess

import pytest

from loadstone import LLM
from tests.cli.harness import COMMAND, write_model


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

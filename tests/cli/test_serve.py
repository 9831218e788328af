import re
import signal
import socket

import httpx
import pytest

from tests.cli.harness import PATIENCE, refusal, reply, user


@pytest.mark.parametrize("names", [[], ["first", "second"]])
def test_serve_answers_under_its_names_until_ctrl_c(model, llm, start, names):
    process = start("serve", model, "--port", "0", *(["--served-model-name", *names] if names else []))
    names = names or [model]
    assert b"INFO Loaded" in process.stderr.readline()
    name, url = re.search(r"Serving (.+) at (http://127\.0\.0\.1:\d+)", process.stderr.readline().decode()).groups()
    assert name.startswith(names[0])

    with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
        assert [each["id"] for each in client.get("/v1/models").json()["data"]] == names
        body = {"model": names[-1], "messages": [user("Hi")], "temperature": 0, "max_tokens": 24}
        (choice,) = client.post("/v1/chat/completions", json=body).json()["choices"]
    assert choice["message"]["content"] == reply(llm, [user("Hi")])

    process.send_signal(signal.SIGINT)
    output, log = process.communicate(timeout=PATIENCE)
    assert (process.returncode, output) == (0, b"")
    assert b"Traceback" not in log


def test_a_port_in_use_is_refused_before_the_model_is_opened():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        message = refusal("serve", "./absent", "--port", port)
    assert port in message
    assert "absent" not in message

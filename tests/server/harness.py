"""A real server on loopback, in a thread, and ways to talk to it."""

import contextlib
import json
import threading
import time

import httpx
import openai

from loadstone.engine.loading import load_engine
from loadstone.engine.settings import EngineSettings
from loadstone.server import bind
from loadstone.server.running import Server
from loadstone.server.service import Service

CONTEXT = 256
NAME, ALIAS = "maker/tiny", "other"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello there"}]
PATIENCE = 60


class Served:
    def __init__(self, service, port):
        self.service, self.engine, self.port = service, service.engine, port
        url = f"http://127.0.0.1:{port}"
        self.web = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=direct)

    def post(self, route, **body):
        return self.web.post(route, content=json.dumps(body))

    def whole(self, route, **body):
        reply = self.post(route, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def chunks(self, route, **body):
        return events(self.post(route, stream=True, **body))


@contextlib.contextmanager
def serving(folder, **settings):
    engine = load_engine(EngineSettings(model=folder, max_model_len=CONTEXT, threads=1, **settings))
    service = Service(engine, [NAME, ALIAS])
    with bind("127.0.0.1", 0) as sock:
        server, served = Server(service, sock), Served(service, sock.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([sock],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            with served.web, served.client:
                yield served
        finally:
            server.should_exit = True
            thread.join()


def events(reply):
    assert reply.status_code == 200 and reply.headers["content-type"].startswith("text/event-stream")
    *data, done, rest = reply.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(each.startswith("data: ") for each in data)
    return [json.loads(each.removeprefix("data: ")) for each in data]


def refusal(reply, status=400):
    """The error's message, once its shape has been checked."""
    assert reply.status_code == status, reply.text
    body = reply.json()
    assert body == {"error": body["error"], "object": "error", **body["error"]}
    assert body["error"].keys() == {"message", "type", "param", "code"} and body["code"] == status
    return body["message"]


def raw_post(route, body):
    content = json.dumps(body)
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.005)

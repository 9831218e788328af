"""An OpenAI-style server whose answers are known: a token for each word, in and out."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def answer(body):
    chat, count = "messages" in body, body["max_tokens"]
    prompt = body["messages"][0]["content"] if chat else body["prompt"]
    if chat:
        yield event(choices=[{"delta": {"role": "assistant", "content": None}}])
    for _ in range(count):
        yield event(choices=[{"delta": {"content": "a"}} if chat else {"text": "a"}])
    yield event(choices=[{"finish_reason": "length"}])
    yield event(choices=[], usage={"prompt_tokens": len(prompt.split()), "completion_tokens": count})
    yield b"data: [DONE]\n\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self._admitted("/v1/models"):
            self._send(200, {"data": [{"id": self.server.model}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._admitted("/v1/chat/completions" if "messages" in body else "/v1/completions"):
            return
        if body["model"] != self.server.model:
            self._send(404, {"error": {"message": f"There is no {body['model']}."}})
            return
        # The warm-up is always answered, and not kept.
        if body["prompt"] == "Once upon a time" if "prompt" in body else "Once" in body["messages"][0]["content"]:
            reply = answer(body)
        else:
            self.server.bodies.append(body)
            reply = self.server.answer(body)
        if isinstance(reply, tuple):
            self._send(*reply)
            return
        self._start(200, "text/event-stream")
        with contextlib.suppress(OSError):
            self.wfile.writelines(reply)

    def _admitted(self, path):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self._send(401, {"error": "Unauthorized"})
        return self.path == path or self._send(404, {"detail": "Not Found"})

    def _start(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def _send(self, status, body):
        self._start(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_server(answer=answer, key=None, model="mock", tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.answer, server.key, server.model, server.bodies = answer, key, model, []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

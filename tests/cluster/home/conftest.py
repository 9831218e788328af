"""Real servers and workers on loopback, as threads, with a quick clock. Ray and mDNS are left out."""

import asyncio
import contextlib
import logging
import queue
import socket
import threading
import uuid
from concurrent.futures import CancelledError, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from loadstone.cluster.home import channel, discovery, door, gathering, reception, secret, seeking, server, worker
from loadstone.cluster.home.background import Background
from loadstone.cluster.home.settings import WorkerSettings
from loadstone.cluster.settings import ClusterSettings
from tests.cluster.harness import ThreadHosts, wait_until

KEY = "correct horse battery"


class Head(ThreadHosts):
    def __init__(self, address, token):
        super().__init__("head")
        self.token, self.socket = token, socket.create_server((address, 0))
        self.address = "{}:{}".format(*self.socket.getsockname())

    def start(self, node, make, *arguments, gpus=0):
        self.alive.append(node)
        return super().start(node, make, *arguments)

    def close(self):
        self.socket.close()
        super().close()


class Home:
    def __init__(self, monkeypatch, caplog):
        self._caplog, self._made, self._loops, self._pool = caplog, queue.SimpleQueue(), [], ThreadPoolExecutor(16)
        self.heads, self.members, self.opened = [], [], []
        self.before_joining = lambda: None
        for module in (server, worker):
            monkeypatch.setattr(module, "Background", self._background)
            monkeypatch.setattr(module, "listening", self._listening)
        monkeypatch.setattr(server, "start_head", self._start_head)
        monkeypatch.setattr(worker, "join_head", self._join_head)

    def serve(self, port=0, **settings):
        """`.hosts` is a future."""
        settings = ClusterSettings(**{"sides": (), "key": KEY, "address": f"127.0.0.1:{port}", **settings})
        started = self._started(server.open_home, settings)
        self.opened.append(started.result)
        return SimpleNamespace(**vars(started), hosts=started.result, address=f"127.0.0.1:{started.port}")

    def work(self, port=0, **settings):
        return self._started(worker.work, WorkerSettings(**{"key": KEY, "address": f"127.0.0.1:{port}", **settings}))

    def logged(self, *parts):
        return [line for line in self._caplog.messages if all(part in line for part in parts)]

    def wait_for(self, *parts):
        return wait_until(lambda: self.logged(*parts))[0]

    def close(self):
        for opened in self.opened:
            if opened.done() and not opened.cancelled() and not opened.exception():
                opened.result().close()
        for loop in self._loops:
            loop.close()
        self._pool.shutdown()

    def _started(self, function, settings):
        result = self._pool.submit(function, settings)
        port, loop = self._made.get(timeout=60), self._made.get(timeout=60)
        return SimpleNamespace(result=result, port=port, loop=loop)

    def _listening(self, *arguments):
        listener = door.listening(*arguments)
        self._made.put(listener.getsockname()[1])
        return listener

    def _background(self):
        self._loops.append(loop := Stoppable())
        self._made.put(loop)
        return loop

    def _start_head(self, address, token):
        self.heads.append(head := Head(address, token))
        return head

    def _join_head(self, head, token, address, cores):
        self.before_joining()
        member = SimpleNamespace(node_id=uuid.uuid4().hex, head=head, token=token, cores=cores, alive=True)
        member.close = lambda: setattr(member, "alive", False)
        self.members.append(member)
        return member


class Stoppable(Background):
    """Closing it from outside ends the thread that uses it, as Ctrl-C would."""

    def __init__(self):
        super().__init__()
        self._lock, self._closed = threading.Lock(), False

    def run(self, work):
        with self._lock:
            if self._closed:
                work.close()
                raise CancelledError
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        return future.result()

    def close(self):
        with self._lock:
            if not self._closed:
                self._closed = True
                super().close()

    @contextlib.contextmanager
    def frozen(self):
        thaw = threading.Event()
        self._loop.call_soon_threadsafe(thaw.wait)
        try:
            yield
        finally:
            thaw.set()


@pytest.fixture
def home(monkeypatch, caplog, tmp_path):
    async def stay_silent(*_):
        await asyncio.Event().wait()

    caplog.set_level(logging.INFO, "loadstone")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(server, "advertise", stay_silent)
    monkeypatch.setattr(discovery.Browser, "browse", stay_silent)
    monkeypatch.setattr(secret, "_COST", 16)
    monkeypatch.setattr(door, "MOST_CALLS_A_SECOND", 10_000)
    for module in (channel, worker):
        monkeypatch.setattr(module, "BEAT_SECONDS", 0.02)
    for module in (reception, seeking):
        monkeypatch.setattr(module, "MOST_MISSED_BEATS", 3000)
    for module in (reception, seeking, worker):
        monkeypatch.setattr(module, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(gathering, "_LOOK_SECONDS", 0.01)
    with contextlib.closing(Home(monkeypatch, caplog)) as made:
        yield made
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []

"""Hosts whose workers are threads of this process. Their links are real, and pass relays that can be blocked."""

import contextlib
import socket
import threading
import time
from concurrent.futures import Future

from loadstone.cluster.hosts import Node
from loadstone.cluster.lanes import WorkerLost

DRIVER = "driver"


def node(name, cores=1, **settings):
    return Node(id=f"id-{name}", name=name, address="127.0.0.1", cores=cores, **settings)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return result


def in_thread(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


class ThreadHosts:
    """`ThreadHosts("a", "b")`, or with Nodes. The first name is the engine's own machine."""

    def __init__(self, *nodes):
        named = enumerate(nodes or ["here"])
        self.alive = [node(each, is_local=not index) if isinstance(each, str) else each for index, each in named]
        """Tests may change this list."""
        self.started = []
        self.changed = threading.Condition()
        self._cuts = set()

    def nodes(self):
        return list(self.alive)

    def start(self, node, make, *arguments, gpus=0):
        self.started.append(process := ThreadProcess(self, node, make, arguments))
        return process

    def close(self):
        for process in self.started:
            process.kill()

    def running(self, name=None):
        """The processes that have not ended, oldest first: all, or one node's."""
        return [each for each in self.started if not each.dead and name in (None, each.node.name)]

    def remove(self, name):
        """The node dies, with its processes."""
        self.alive = [each for each in self.alive if each.name != name]
        for process in self.running(name):
            process.kill()

    def cut(self, name, other=None):
        """Nothing passes between this node and another, or DRIVER; or, with no other, between it and anybody."""
        self._cuts.add(frozenset((name, other)))

    def mend(self):
        with self.changed:
            self._cuts.clear()
            self.changed.notify_all()

    def blocks(self, caller, called):
        """A caller of None is the driver."""
        one, two = caller.node.name if caller else DRIVER, called.node.name
        is_cut = one != two and any(frozenset(pair) in self._cuts for pair in ((one, two), (one, None), (two, None)))
        return is_cut or called.frozen or (caller is not None and caller.frozen)


class ThreadProcess:
    def __init__(self, hosts, node, make, arguments):
        self.hosts, self.node = hosts, node
        self.dead, self.frozen, self.left = node not in hosts.alive, False, False
        """`left` is set when a worker ends itself."""
        self.address = None
        """That of the relay through which the driver reaches it."""
        self._made, self._calls, self._sockets = Future(), [], []
        if not self.dead:
            in_thread(self._make, make, arguments)

    @property
    def object(self):
        return self._made.result(60)

    def call(self, method, *arguments):
        future = Future()
        with self.hosts.changed:
            self._calls.append(future)
        if self.dead:
            self.kill()
        else:
            in_thread(self._call, future, method, arguments)
        return future

    def freeze(self):
        """Like SIGSTOP to everybody else: its connections stay open, and nothing passes."""
        self.frozen = True

    def thaw(self):
        with self.hosts.changed:
            self.frozen = False
            self.hosts.changed.notify_all()

    def kill(self):
        with self.hosts.changed:
            self.dead, self.frozen = True, False
            self.hosts.changed.notify_all()
            calls, self._calls, sockets, self._sockets = self._calls, [], self._sockets, []
        for each in sockets:
            _shut(each)
        for future in calls:
            future.set_exception(WorkerLost(f"The process on {self.node.name} has died."))
        self._made.add_done_callback(lambda made: made.exception() or getattr(made.result(), "close", bool)())

    def _make(self, make, arguments):
        try:
            made = make(*arguments)
        except Exception as error:
            self._made.set_exception(error)
            return
        if port := getattr(made, "port", None):
            self._real_address, dial = port.address, port.dial
            self.address = port.address = self._relay_from(None)
            port.dial = lambda address, label: dial(self._towards(address), label)
            made.leave = self._leave
        self._made.set_result(made)

    def _leave(self):
        self.left = not self.dead
        self.kill()

    def _call(self, future, method, arguments):
        result = error = None
        try:
            result = getattr(self.object, method)(*arguments)
        except Exception as raised:
            error = raised
        with self.hosts.changed:
            self.hosts.changed.wait_for(lambda: self.dead or not self.hosts.blocks(None, self))
            if future not in self._calls:
                return
            self._calls.remove(future)
        future.set_exception(error) if error else future.set_result(result)

    def _towards(self, address):
        return next(each for each in reversed(self.hosts.started) if each.address == address)._relay_from(self)

    def _relay_from(self, caller):
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        self._own(listener)
        in_thread(self._relay, listener, caller)
        return address

    def _own(self, *sockets):
        with self.hosts.changed:
            self._sockets += sockets
            if self.dead:
                for each in sockets:
                    _shut(each)

    def _relay(self, listener, caller):
        with listener, contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(self._real_address)
                for each in ends:
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for owner in filter(None, (self, caller)):
                    owner._own(*ends)
                in_thread(self._join, ends, caller)

    def _join(self, ends, caller):
        back = threading.Thread(target=self._pump, args=(*reversed(ends), caller), daemon=True)
        back.start()
        self._pump(*ends, caller)
        back.join()
        for each in ends:
            each.close()

    def _pump(self, source, target, caller):
        def passes():
            return self.dead or (caller and caller.dead) or not self.hosts.blocks(caller, self)

        with contextlib.suppress(OSError):
            while True:
                data = source.recv(1 << 16)
                with self.hosts.changed:
                    self.hosts.changed.wait_for(passes)
                if not data:
                    break
                target.sendall(data)
        _shut(source)
        _shut(target)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)

import contextlib
import socket
import threading

import pytest


class Relay:
    """A NameNode's stand-in on loopback that passes bytes on until it is told to fail."""

    def __init__(self, default_fs):
        host, port = default_fs.removeprefix("hdfs://").split(":")
        self.default_fs, self.upstream = default_fs, (host, int(port))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.authority = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.state = "up"  # or "down", which hangs up, or "frozen", which says nothing
        self.triggers = []
        self.sockets = []
        threading.Thread(target=self.accept, daemon=True).start()

    def through(self, uri):
        return uri.replace(self.default_fs, f"hdfs://{self.authority}")

    def on(self, method, skip=0, lose_answer=False, down_for=0.0):
        """Hang up at a request for `method`: before the NameNode gets it or, with `lose_answer`, after."""
        self.triggers.append({"method": method.encode(), "skip": skip, "lose_answer": lose_answer, "down": down_for})

    def fail(self, state, seconds=None):
        self.state = state
        if seconds:
            timer = threading.Timer(seconds, setattr, (self, "state", "up"))
            timer.daemon = True
            timer.start()

    def accept(self):
        with contextlib.suppress(OSError):  # until the listener closes
            while True:
                client = self.listener.accept()[0]
                server = socket.create_connection(self.upstream)
                self.sockets += [client, server]
                doomed = threading.Event()
                threading.Thread(target=self.pump, args=(client, server, doomed, True), daemon=True).start()
                threading.Thread(target=self.pump, args=(server, client, doomed, False), daemon=True).start()

    def pump(self, source, target, doomed, is_request):
        with contextlib.suppress(OSError):  # until either side hangs up
            while (data := source.recv(1 << 16)) and self.state != "down" and not doomed.is_set():
                if is_request and (trigger := self.fired(data)):
                    doomed.set()
                    if trigger["down"]:
                        self.fail("down", trigger["down"])
                    if trigger["lose_answer"]:
                        target.sendall(data)
                        return  # the other direction hangs up when the answer comes
                    break
                if self.state != "frozen":
                    target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def fired(self, data):
        for trigger in self.triggers:
            if trigger["method"] in data:
                trigger["skip"] -= 1
                if trigger["skip"] < 0:
                    self.triggers.remove(trigger)
                    return trigger
        return None

    def close(self):
        for end in [self.listener, *self.sockets]:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()


@pytest.fixture
def relay(hadoop):
    with contextlib.closing(Relay(hadoop.default_fs)) as relay:
        yield relay

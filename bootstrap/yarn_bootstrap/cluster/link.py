"""A task's line to its agent and to the supervisor's desk."""

import dataclasses
import faulthandler
import json
import os
import select
import socket
import threading
import time
from pathlib import Path
from typing import Any

from yarn_bootstrap.cluster import rpc
from yarn_bootstrap.cluster.messages import Briefing, Orders, Phase, TaskState
from yarn_bootstrap.errors import JobError
from yarn_bootstrap.waiting import wait_for

PULSE_SECONDS = 0.25
MESSAGE_BYTES = 200_000  # about the most that a datagram socket carries
TEXT_LIMIT = 6000  # characters of a failure's message


def line_pair() -> tuple[socket.socket, socket.socket]:
    """Each message on it arrives whole or not at all, even if its sender is frozen or killed."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(line: socket.socket, message: Any) -> None:
    line.send(json.dumps(dataclasses.asdict(message)).encode())


def receive(line: socket.socket) -> dict[str, Any] | None:
    """The next message, or None if the other side has gone."""
    try:
        data = line.recv(MESSAGE_BYTES)
    except ConnectionResetError:  # it went with messages of ours unread; those that it sent are still to be had
        data = line.recv(MESSAGE_BYTES)
    return json.loads(data) if data else None


def shorten(text: str, limit: int = TEXT_LIMIT) -> str:
    return text if len(text) <= limit else f"{text[: limit // 3]}\n  [...]\n{text[-limit * 2 // 3 :]}"


def _resident_mib() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


class Link:
    """Change `state` freely: a thread sends it several times a second, and keeps `orders` current."""

    def __init__(self, line: socket.socket, briefing: Briefing, secret: str, role: str, index: int, host: str) -> None:
        self.briefing, self.role, self.index, self.host = briefing, role, index, host
        self.state = TaskState(phase=Phase.STARTING, pid=os.getpid())
        self.orders = Orders()
        self.cluster: dict[str, list[str]] | None = None
        self.closed = False
        self.crash_file: int | None = None  # where the agent looks for the stack of a crash
        self._line, self._secret = line, secret
        self._desk: rpc.Client | None = None
        self._lock = threading.Lock()
        self._confirmed_at = time.monotonic()

    def open(self) -> None:
        threading.Thread(target=self._pulse, name="link", daemon=True).start()

    def _pulse(self) -> None:
        while not self.closed:
            if select.select([self._line], [], [], PULSE_SECONDS)[0]:
                message = receive(self._line)
                if message is None:
                    return
                self.orders = Orders(**message)
                self.state.incarnation = self.state.incarnation or self.orders.incarnation
                self.cluster = self.cluster or self.orders.cluster
            self.update(memory_mib=_resident_mib())

    def update(self, **changes: Any) -> None:
        """Change the state and send it at once."""
        with self._lock:
            vars(self.state).update(changes)
            try:
                send(self._line, self.state)
            except (BrokenPipeError, ConnectionResetError):
                self.closed = True  # the agent has gone, and whoever started it deals with this process

    def await_peers(self, port: int, ckp_dir: str) -> dict[str, list[str]]:
        """Publish this task's port, and return every task's address."""
        if self.crash_file is not None:
            faulthandler.enable(self.crash_file)  # again, because `tf.app.run` points it at stderr
        self.update(phase=Phase.WAITING, port=port, ckp_dir=ckp_dir)
        return wait_for("this task's peers", lambda: self.cluster, self.briefing.peers_timeout, every=0.02)

    def note(self, text: str) -> None:
        """Tell the user something that belongs in the run's result."""
        self.update(notes=[*self.state.notes[-9:], shorten(text, 1000)])

    def ask(self, method: str, *args: Any) -> Any:
        """Call the desk. Raises Replaced if the supervisor has given this task up."""
        if self._desk is None:  # not before: a job may fork at its start, which a gRPC channel does not survive
            self._desk = rpc.Client(self.briefing.desk, "the run's supervisor", self._secret)
        asked_at = time.monotonic()
        seconds = 3 * self.briefing.heartbeat_timeout
        answer = self._desk.call(method, self.state.incarnation, *args, seconds=seconds, patient=True)
        self._confirmed_at = asked_at
        return answer

    def check_lease(self) -> None:
        """Make sure that this task still has its slot. It cannot have lost it sooner than a heartbeat's timeout."""
        if time.monotonic() - self._confirmed_at > self.briefing.heartbeat_timeout / 4:
            self.ask("confirm")


_current: Link | None = None


def set_current(link: Link | None) -> None:
    global _current
    _current = link


def find_current() -> Link | None:
    return _current


def current() -> Link:
    if _current is None:
        raise JobError("this helper works only inside a job: call it from `worker_do`")
    return _current

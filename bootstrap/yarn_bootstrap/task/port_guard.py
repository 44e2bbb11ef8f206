"""A task's port, open to the run's own hosts alone. TensorFlow would run any graph for anyone.

We listen on the port first, and TensorFlow's server shares it. The kernel hands that server only connections from the
run's hosts, so there is no moment without a guard, even if a script starts its server in another process. Where the
kernel allows it, the server's own socket gets a filter too, and that alone then guards a port that the user chose.
"""

import contextlib
import ctypes
import errno
import ipaddress
import os
import select
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from yarn_bootstrap.errors import ClusterError, Replaced, UsageError
from yarn_bootstrap.protocol import addresses
from yarn_bootstrap.protocol.addresses import Network
from yarn_bootstrap.task import failure, packet_filter
from yarn_bootstrap.task.context import TaskContext
from yarn_bootstrap.waiting import wait_for

LOOK_SECONDS = 0.1
ROUTES_TRIED = 8  # peers of each role


class PortGuard:
    """Enter it, publish `port` through `await_peers`, and call `guard_server` once a server of this process listens."""

    def __init__(self, task: TaskContext, port: int | None = None, has_server: bool = True) -> None:
        self._task, self._socket = task, None if port else _reserve()
        self.port: int = self._socket.getsockname()[1] if self._socket else port or 0
        self._always = addresses.allowed() if has_server else None
        self._is_listening = False
        self._listeners: list[socket.socket] = []  # on other ports
        self._networks: list[Network] = self._always or []
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._follower = threading.Thread(target=self._follow_hosts, name="port guard", daemon=True)

    def __enter__(self) -> Self:
        if self._socket and self._always:
            self._filter_socket(listen=True)
        return self

    def await_peers(self, ckp_dir: str) -> dict[str, list[str]]:
        task = self._task
        if self._always:
            wait_for("this task's incarnation", lambda: task.state.incarnation, task.run_info.peers_timeout, 0.02)
            coordinator = [] if task.run_info.coordinator.startswith("unix:") else [task.run_info.coordinator]
            self._introduce(addresses.resolve(task.host), coordinator)
        cluster = task.await_peers(self.port, ckp_dir)
        if self._always:
            self._introduce(set(), _some_of(cluster))
            self._refresh()
            self._follower.start()
        return cluster

    def take_given_port(self) -> None:
        """Once it is free, and before the server starts."""
        if self._always and not (self._socket or packet_filter.may_drop()):
            try:
                self._socket = _reserve(self.port)
            except OSError as error:
                raise ClusterError(f"cannot listen on port {self.port}: {error.strerror}") from error
            self._filter_socket(listen=True)

    def listen(self) -> socket.socket:
        """On one more port, behind the same filter. Where the kernel allows none, `admits` alone guards it."""
        listener = _bound()
        with self._lock, _explained(len(self._networks)):
            if self._always:
                packet_filter.drop_others(listener, self._networks)
                self._listeners.append(listener)
        listener.listen(socket.SOMAXCONN)
        return listener

    def admits(self, address: str) -> bool:
        return not self._always or addresses.is_within(address, self._networks)

    def _introduce(self, own: set[str], peers: Sequence[str]) -> None:
        hosts = [self._task.host, *(peer.rpartition(":")[0] for peer in peers)]
        self._task.shared.add_addresses(self._task.host, sorted(own | addresses.sources_towards(hosts)))

    def _refresh(self) -> None:
        self._networks = (self._always or []) + [ipaddress.ip_network(each) for each in self._task.shared.addresses()]
        self._filter_socket()
        self.guard_server()
        with self._lock, _explained(len(self._networks)):
            for listener in self._listeners:
                packet_filter.drop_others(listener, self._networks)

    def _filter_socket(self, listen: bool = False) -> None:
        if self._socket:
            with self._lock, _explained(len(self._networks)):
                packet_filter.drop_others(self._socket, self._networks)
                if listen:
                    self._socket.listen()
                    self._socket.setblocking(False)
                    self._is_listening = True
                if self._is_listening:
                    packet_filter.divert_others(self._socket, self._networks)

    def guard_server(self) -> None:
        """Filter this process's listeners on the port, and end the connections that the filter came too late for."""
        with self._lock, _explained(len(self._networks)):
            for listening in (True, False) if self._always else ():
                for found in _sockets_on(self.port):
                    if bool(found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)) != listening:
                        continue
                    if listening:
                        packet_filter.drop_others(found, self._networks)
                    else:
                        _end_unless_within(found, self._networks)

    def _follow_hosts(self) -> None:
        """Follow replacements and scaling."""
        seen, looks = 0, 0
        try:
            while not self._closed.wait(LOOK_SECONDS):
                if (changed := self._task.desired.hosts_changed) > seen:
                    seen, looks = changed, 0
                    self._refresh()
                if (looks := looks + 1) == 10:  # a connection that was made, but not yet accepted, at the last look
                    self.guard_server()
                self._turn_away()
        except Replaced:
            return  # its work is done, or else its lease tells it so
        except Exception as error:  # noqa: BLE001 (it is reported)
            if not self._closed.is_set():
                failure.halt(self._task, error)

    def _turn_away(self) -> None:
        """Strangers, and peers that come before the server and will try again."""
        with self._lock:
            while self._is_listening and self._socket and select.select([self._socket], [], [], 0)[0]:
                with contextlib.suppress(BlockingIOError, ConnectionAbortedError):  # it has given up already
                    self._socket.accept()[0].close()

    def __exit__(self, *_: object) -> None:
        """The port stays guarded, for the hosts that it had last."""
        self._closed.set()
        _GUARD_SOCKETS.append(self._socket)


_GUARD_SOCKETS: list[
    socket.socket | None
] = []  # open for as long as the process lives, since its server cannot be stopped


def _some_of(cluster: Mapping[str, Sequence[str]]) -> list[str]:
    return [address for tasks in cluster.values() for address in tasks[:ROUTES_TRIED] if address]


def _bound(port: int = 0) -> socket.socket:
    """That port or a free one, on the kind of socket that gRPC will choose: one for IPv4 and IPv6 if ::1 is there."""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        listener = socket.socket(socket.AF_INET6)
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        listener = socket.socket(socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))  # connections to it may be closing still
    listener.bind(("", port))
    return listener


def _reserve(port: int = 0) -> socket.socket:
    """For TensorFlow's server to share."""
    listener = _bound(port)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # only now, or another run's port could come up
    os.environ["TF_GRPC_REUSE_PORT"] = "true"
    return listener


def _sockets_on(port: int) -> Iterator[socket.socket]:
    """Copies of this process's TCP sockets that have this local port."""
    libc, name = ctypes.CDLL(None), ctypes.create_string_buffer(128)

    def is_ours(number: int) -> bool:
        failed = libc.getsockname(number, name, ctypes.byref(ctypes.c_uint32(len(name))))
        is_ip = not failed and struct.unpack_from("H", name)[0] in (socket.AF_INET, socket.AF_INET6)
        return is_ip and struct.unpack_from(">H", name, 2)[0] == port

    for number in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208 (numbers, not paths)
        if is_ours(number) and (copy := libc.dup(number)) >= 0:
            if not is_ours(copy):  # another thread has closed it and opened something else
                os.close(copy)
                continue
            with socket.socket(fileno=copy) as found:
                if found.type == socket.SOCK_STREAM:
                    yield found


def _end_unless_within(connection: socket.socket, networks: Sequence[Network]) -> None:
    try:
        if not addresses.is_within(connection.getpeername()[0], networks):
            connection.shutdown(socket.SHUT_RDWR)
            packet_filter.drop_others(connection, [])
    except OSError as error:
        if error.errno != errno.ENOTCONN:
            raise


@contextlib.contextmanager
def _explained(count: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot limit this task's port to {count:,} addresses: {error.strerror}.\n"
            "  For very many hosts, give their network with --allow-hosts. `--allow-hosts any` does without a filter."
        ) from error


@dataclass
class ServerBinding:
    """Where a task's server goes."""

    port: int | None = None  # None: any free one
    alone: bool = False  # no server at all
    release: Callable[[], None] = lambda: None  # frees the port

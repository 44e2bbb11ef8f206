"""Who can reach a task's port."""

import contextlib
import ipaddress
import random
import select
import socket
import types

import pytest

from yarn_bootstrap.errors import ClusterError, UsageError
from yarn_bootstrap.protocol import addresses, rpc
from yarn_bootstrap.task import packet_filter, port_guard


def connect(port, source="127.0.0.1"):
    """On loopback the answer comes at once, or never."""
    with contextlib.suppress(TimeoutError):
        return socket.create_connection(("127.0.0.1", port), 0.05, (source, 0))


def reaches(server, source):
    connection = connect(server.getsockname()[1], source)
    return bool(connection and select.select([server], [], [], 0.05)[0] and server.accept())


def test_a_filter_admits_just_its_networks_among_thousands():
    rng = random.Random(0)
    hosts = [ipaddress.ip_address("127.1.0.0") + 2 * n for n in rng.sample(range(30_000), 1500)]
    networks = [*map(ipaddress.ip_network, hosts), *map(ipaddress.ip_network, ["127.2.3.0/24", "fd00::/8", "::1"])]
    tried = [*hosts[::100], *(host + 1 for host in hosts[::150]), "127.2.3.77", "127.2.4.77"]
    with socket.create_server(("127.0.0.1", 0), reuse_port=True, backlog=99) as guard:
        packet_filter.divert_others(guard, networks)
        with socket.create_server(guard.getsockname(), reuse_port=True) as server:
            admitted = [reaches(server, str(source)) for source in tried]
    assert admitted == [True] * 15 + [False] * 10 + [True, False]


@pytest.fixture
def task(monkeypatch):
    """Of a run whose only host is 127.0.0.1, on a machine where the rest of 127.0.0.0/8 stands for other hosts."""
    monkeypatch.setattr(addresses, "LOOPBACK", [ipaddress.ip_network("127.0.0.1")])
    monkeypatch.setenv("TF_GRPC_REUSE_PORT", "false")  # the guard sets it, and later tests must not inherit that
    return types.SimpleNamespace()


@pytest.mark.parametrize("privileged", [True, False])
def test_a_server_is_guarded_from_its_first_moment_with_no_help_of_its_own(task, monkeypatch, privileged):
    monkeypatch.setattr(packet_filter, "may_drop", lambda may=packet_filter.may_drop(): privileged and may)  # noqa: B008
    with port_guard.PortGuard(task) as guard:
        check_guarded(guard)


def test_a_given_port_is_guarded_where_the_kernel_allows_no_filter(task, monkeypatch):
    monkeypatch.setattr(packet_filter, "may_drop", lambda: False)
    with socket.create_server(("", 0)) as earlier, port_guard.PortGuard(task, earlier.getsockname()[1]) as guard:
        with pytest.raises(ClusterError, match=f"cannot listen on port {guard.port}"):
            guard.take_given_port()
        earlier.close()
        guard.take_given_port()
        check_guarded(guard)


def check_guarded(guard):
    with socket.socket(guard._socket.family) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        server.bind(("", guard.port))
        server.listen()
        assert not any(reaches(server, "127.0.0.2") for _ in range(8))
        assert all(reaches(server, "127.0.0.1") for _ in range(8))


def test_a_strangers_earlier_connection_to_a_given_port_is_closed(task):
    with socket.create_server(("127.0.0.1", 0)) as server, port_guard.PortGuard(task, server.getsockname()[1]) as guard:
        ours, strangers = connect(guard.port), connect(guard.port, "127.0.0.2")
        accepted = [server.accept()[0] for _ in "ab"]
        guard.guard_server()
        ours.send(b"a")
        assert [each.recv(1) for each in (accepted[0], accepted[1], strangers)] == [b"a", b"", b""]
        assert bool(connect(guard.port, "127.0.0.2")) != packet_filter.may_drop()


def test_a_server_can_ask_who_calls():
    callers = []
    server = rpc.Server("127.0.0.1:0", {"where": lambda: "a secret"}, admits=callers.append)
    with pytest.raises(rpc.Unreachable, match="none of the run's hosts"):
        rpc.Client(f"127.0.0.1:{server.port}", "it").call("where")
    server.close()
    assert callers == ["127.0.0.1"]


def test_networks_that_a_user_adds():
    assert addresses.allowed(" Any") is None
    assert list(map(str, addresses.allowed("10.1.2.3/16, fd00::1")[2:])) == ["10.1.0.0/16", "fd00::1/128"]
    with pytest.raises(UsageError, match="node7"):
        addresses.allowed("node7")

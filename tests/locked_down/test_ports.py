"""Who can reach a task's port."""

import contextlib
import ipaddress
import json
import random
import socket
import sys
import types

import pytest

from support.counting import COUNTING, held, saved, write_data
from support.hosts import SUBNET, SUBNET_6, network
from support.runs import COMMAND, until
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.protocol import addresses, rpc
from yarn_bootstrap.task import packet_filter, port_guard

KNOCK = """
import socket, sys
for host in sys.argv[2:]:
    try:
        socket.create_connection((host, int(sys.argv[1])), 1.5).close()
        print("open")
    except TimeoutError:
        print("shut")
"""


def connect(port, source="127.0.0.1"):
    """On loopback the answer comes at once, or never."""
    with contextlib.suppress(TimeoutError):
        return socket.create_connection(("127.0.0.1", port), 0.05, (source, 0))


def test_a_filter_admits_just_its_networks_among_thousands():
    rng = random.Random(0)
    hosts = [ipaddress.ip_address("127.1.0.0") + 2 * n for n in rng.sample(range(30_000), 1500)]
    networks = [*map(ipaddress.ip_network, hosts), *map(ipaddress.ip_network, ["127.2.3.0/24", "fd00::/8", "::1"])]
    tried = [*hosts[::100], *(host + 1 for host in hosts[::150]), "127.2.3.77", "127.2.4.77"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        packet_filter.drop_others(listener, networks)
        admitted = [bool(connect(listener.getsockname()[1], str(source))) for source in tried]
    assert admitted == [True] * 15 + [False] * 10 + [True, False]


@pytest.fixture
def link(monkeypatch):
    """Of a run whose only host is 127.0.0.1, on a machine where the rest of 127.0.0.0/8 stands for other hosts."""
    monkeypatch.setattr(addresses, "LOOPBACK", [ipaddress.ip_network("127.0.0.1")])
    monkeypatch.delenv("TF_GRPC_REUSE_PORT", raising=False)
    return types.SimpleNamespace()


def test_a_server_is_guarded_from_its_first_moment_with_no_help_of_its_own(link):
    with port_guard.PortGuard(link) as guard, socket.socket(guard._socket.family) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        server.bind(("", guard.port))
        server.listen()
        server.settimeout(5)
        assert not any(connect(guard.port, "127.0.0.2") for _ in range(8))
        for _ in range(8):
            assert connect(guard.port) and addresses.plain(server.accept()[1][0]).compressed == "127.0.0.1"


def test_a_strangers_earlier_connection_to_a_given_port_is_closed(link):
    with socket.create_server(("127.0.0.1", 0)) as server, port_guard.PortGuard(link, server.getsockname()[1]) as guard:
        ours, strangers = connect(guard.port), connect(guard.port, "127.0.0.2")
        accepted = [server.accept()[0] for _ in "ab"]
        guard.guard_server()
        ours.send(b"a")
        assert [each.recv(1) for each in (accepted[0], accepted[1], strangers)] == [b"a", b"", b""]
        assert not connect(guard.port, "127.0.0.2")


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


def knock(user, net, source, port, target):
    """Over IPv4 and over IPv6."""
    command = [sys.executable, "-c", KNOCK, port, f"{SUBNET}{target}", f"{SUBNET_6}{target}"]
    return user.start(*net.inside(source, *command)).result().out.split()


@pytest.mark.slow
def test_the_ps_follows_scaling_and_replacements_between_namespaces(user):
    flags = [f"--data_dir={write_data(user.folder / 'data')}", "--epochs=200", f"--hold={held(user.folder)}"]

    def tasks():
        path = user.folder / "status.json"
        return json.loads(path.read_text())["tasks"] if path.exists() else []

    def training(count):
        return lambda: sum(bool(task["step"]) and task["state"] == "running" for task in tasks()) == count

    with network(hosts=6) as net:
        run = user.start(*net.command(COUNTING, *flags))
        until("two workers", training(2))
        ps, *_, worker = tasks()
        assert ps["host"] == f"{SUBNET}1"

        def admitted():
            return [n for n in range(2, 7) if "open" in knock(user, net, n, ps["port"], 1)]

        assert admitted() == [2, 3]
        assert knock(user, net, 6, worker["port"], worker["host"].removeprefix(SUBNET)) == ["shut", "shut"]
        (user.folder / "workers").write_text("3")
        until("a third worker", training(3))
        assert admitted() == [2, 3, 4]
        net.cut_off(f"{SUBNET}4")
        until("its replacement", lambda: tasks()[-1]["host"] == f"{SUBNET}5" and training(3)())
        net.connect(f"{SUBNET}4")
        assert admitted() == [2, 3, 5]
        run.process.kill()


@pytest.mark.slow
def test_tasks_started_by_hand_admit_each_other_over_ipv6_alone(user):
    hosts = [f"--ps_hosts=[{SUBNET_6}1]:2222", f"--worker_hosts=[{SUBNET_6}2]:2222", "--ckp_dir=model", "--epochs=3"]
    job = [sys.executable, COUNTING, f"--data_dir={write_data(user.folder / 'data')}", f"--hold={held(user.folder)}"]
    with network(hosts=3) as net:
        ps = user.start(*net.inside(1, *job, *hosts, "--job_name=ps"))
        stranger = user.start(*net.inside(3, *job, *hosts, "--job_name=worker")).result()
        assert stranger.code == 75 and f"{SUBNET_6}3 is none of the run's hosts" in stranger.err
        worker = user.start(*net.inside(2, *job, *hosts, "--job_name=worker"))
        until("training", lambda: "training" in ps.err)
        assert [knock(user, net, n, 2222, 1) for n in (2, 3)] == [["shut", "open"], ["shut", "shut"]]
        (user.folder / "hold").unlink()
        assert (worker.result().code, ps.result().code) == (0, 0)
    assert set(saved(user.folder / "model")["seen"]) == {3}


@pytest.mark.slow
@pytest.mark.parametrize(("allowed", "answers"), [("", ["shut", "shut"]), (f"{SUBNET_6}/64", ["shut", "open"])])
def test_a_local_run_of_a_plain_script_admits_loopback_and_what_it_is_told_to(user, allowed, answers):
    (user.folder / "serve.py").write_text(
        "import json, os, tensorflow as tf\n"
        "config = json.loads(os.environ['TF_CONFIG'])\n"
        "server = tf.distribute.Server(config['cluster'], 'worker', 0)\n"
        "print('serving at', config['cluster']['worker'][0], flush=True)\n"
        "server.join()\n"
    )
    with network(hosts=2) as net:
        flags = ["--plain", "--workers=1", "--ps=0", f"--allow-hosts={allowed}"]
        run = user.start(*net.inside(1, *COMMAND, "run", "serve.py", *flags))
        port = until("its server", lambda: run.err.partition("serving at 127.0.0.1:")[2].split())[0]
        assert knock(user, net, 2, port, 1) == answers
        assert (
            user.start(*net.inside(1, sys.executable, "-c", KNOCK, port, "127.0.0.1", "::1")).result().out
            == "open\n" * 2
        )

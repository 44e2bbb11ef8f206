"""Who can reach a task's port."""

import json
import sys

import pytest

from support.counting import COUNTING, held, saved, write_data
from support.hosts import SUBNET, SUBNET_6, network
from support.runs import COMMAND, until

KNOCK = """
import socket, sys
for host in sys.argv[2:]:
    try:
        socket.create_connection((host, int(sys.argv[1])), 1.5).close()
        print("open")
    except TimeoutError:
        print("shut")
"""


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

        listening = user.start(*net.inside(1, "ss", "-Hltn")).result().out.splitlines()
        (exchange,) = {int(line.split()[3].rpartition(":")[2]) for line in listening} - {ps["port"]}

        def admitted():
            found = [[n for n in range(2, 7) if "open" in knock(user, net, n, at, 1)] for at in (ps["port"], exchange)]
            assert found[0] == found[1]
            return found[0]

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

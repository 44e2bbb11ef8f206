"""Partitions between hosts that are network namespaces."""

import json

import pytest

from support.counting import COUNTING, held, saved, write_data
from support.hosts import network
from support.runs import alive, until


@pytest.mark.slow
def test_a_chief_and_a_ps_that_are_cut_off_are_replaced_and_do_no_harm_when_they_return(user):
    flags = [
        "--data_dir",
        write_data(user.folder / "data", 4000),
        "--records=4000",
        "--epochs=8",
        "--checkpoint_secs=2",
    ]

    def status():
        path = user.folder / "status.json"
        return json.loads(path.read_text()) if path.exists() else {"checkpoint": None}

    def task(role, index):
        return next(each for each in status()["tasks"] if (each["role"], each["index"]) == (role, index))

    with network(hosts=5) as net:
        run = user.start(*net.command(COUNTING, *flags, f"--hold={held(user.folder)}"))
        until("a checkpoint", lambda: status()["checkpoint"])
        assert len({each["host"] for each in status()["tasks"]}) == 3

        for restarts, role in enumerate(["worker", "ps"], 1):
            lost, other = task(role, 0), task("worker", 1)
            net.cut_off(lost["host"])
            until("the loss to be noticed", lambda n=restarts: status()["restarts"] == n)
            if role == "worker":
                assert task("worker", 1)["step"] > other["step"] + 20 and task("worker", 1)["pid"] == other["pid"]
            until("training to go on", lambda: status()["restart_log"][-1]["seconds"])
            net.connect(lost["host"])
            until("the old task to end", lambda pid=lost["pid"]: not alive(pid), 60)
            assert task(role, 0)["host"] != lost["host"]

        (user.folder / "hold").unlink()
        assert run.result().code == 0
    assert (status()["state"], status()["restarts"]) == ("succeeded", 2), status()
    assert saved(user.folder / "model")["seen"].min() == 8

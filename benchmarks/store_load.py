"""The load on Skein's real store from 50 and from 1,000 simulated tasks, with the real agent and supervisor.

    python benchmarks/store_load.py

Needs a cluster. Load is counted for each heartbeat, not each second, so that a slow machine cannot flatter it.
Each task also asks the coordinator once for its ClusterSpec, which is counted apart.
"""

import collections
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

from rig import verdict

from support.runs import until
from support.yarn import idle_application
from yarn_bootstrap.agent import loop
from yarn_bootstrap.protocol import messages
from yarn_bootstrap.protocol.config import RunConfig, RunInfo
from yarn_bootstrap.protocol.messages import Container, DesiredState, Heartbeat, Phase, TaskState
from yarn_bootstrap.protocol.skein_app import SkeinStore
from yarn_bootstrap.supervisor.coordinator.service import Coordinator
from yarn_bootstrap.supervisor.loop import Supervisor

SECONDS = 20


class Counted:
    def __init__(self, store: SkeinStore) -> None:
        self._store, self._lock, self.load = store, threading.Lock(), collections.Counter[str]()

    def __getattr__(self, method: str) -> Any:
        def call(*args: Any) -> Any:
            result = getattr(self._store, method)(*args)
            sequence = method == "put" and args[0].startswith(messages.HEARTBEAT_PREFIX)
            with self._lock:
                self.load.update(calls=1, bytes=len(json.dumps([args, result])), beats=sequence)
            return result

        return call


class Simulated:
    """A task that trains for ever."""

    def __init__(self, ask: Callable[[int], Any], answers: list[int]) -> None:
        self.state, self._ask, self._answers = TaskState(), ask, answers

    def reconcile(self, desired: DesiredState) -> None:
        if desired.incarnation != self.state.incarnation:
            self.state = TaskState(desired.incarnation, Phase.WAITING, pid=1, port=40000)
        elif desired.released and self.state.phase == Phase.WAITING:
            self._answers.append(len(json.dumps(self._ask(desired.incarnation))))
            self.state.phase, self.state.step = Phase.RUNNING, 0

    def listen(self, seconds: float) -> None:
        time.sleep(seconds)
        if self.state.step is not None:
            self.state.step = self.state.progress_count = self.state.progress_count + 1


class Granted:
    def __init__(self, containers: list[Container]) -> None:
        self.list = lambda: containers


def measure(tasks: int) -> dict[str, float]:
    with idle_application() as app, tempfile.TemporaryDirectory() as folder:
        store: Any = Counted(SkeinStore(app))
        roles = ["ps"] + ["worker"] * (tasks - 1)
        containers = [Container(app.add_container("worker").id, role, "running") for role in roles]
        members = [Heartbeat(role=role, index=messages.UNASSIGNED, host="node.example") for role in roles]
        coordinator, addresses = Coordinator(), []
        info = RunInfo(
            "run",
            RunConfig("job", [f"--ckp_dir={folder}"], workers=tasks - 1, heartbeat_timeout=120),
            folder,
            False,
            "",
        )
        ask = coordinator.methods("run")["cluster"]
        granted: Any = Granted(containers)
        over, latest = threading.Event(), {"tasks": [], "restarts": 0}
        threads = [
            threading.Thread(target=Supervisor(info, store, granted, coordinator, {}).run, args=(latest.update,))
        ]
        for container, member in zip(containers, members, strict=True):
            agent = loop.Agent(store, container.id, member, Simulated(ask, addresses), 120)
            threads.append(threading.Thread(target=agent.serve, args=(over.is_set,)))
        for thread in threads:
            thread.start()
        try:
            until("all to train", lambda: sum(task["state"] == "running" for task in latest["tasks"]) == tasks, 600)
            start_up = store.load.copy()
            time.sleep(SECONDS)
            steady = store.load - start_up
            assert not latest["restarts"]
        finally:
            store.put(messages.STOP_KEY, True)
            over.set()
            for thread in threads:
                thread.join(300)
    print(
        f"{tasks} tasks: {steady['calls'] / steady['beats']:.2f} calls"
        f" and {steady['bytes'] / steady['beats']:,.0f} bytes a heartbeat,"
        f" at {steady['beats'] / SECONDS / tasks:.2f} a second;"
        f" {start_up['bytes'] / 1e6:.1f} MB to start, and {sum(addresses) / 1e6:.2f} MB of addresses"
    )
    for_each = {f"{what} for each heartbeat": steady[what] / steady["beats"] for what in ("calls", "bytes")}
    return for_each | {f"{what} for each task to start": start_up[what] / tasks for what in ("calls", "bytes")}


if __name__ == "__main__":
    few, many = measure(50), measure(1000)
    met = [verdict(f"{what}, 1,000 / 50", many[what] / few[what], 1) for what in few]
    sys.exit(int(not all(met)))

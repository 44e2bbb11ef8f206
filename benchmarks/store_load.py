"""The load on Skein's real store from 50 and from 1,000 simulated tasks, with the real agent and supervisor.

    python benchmarks/store_load.py

Needs a cluster. Each loop takes its turn on a simulated clock, at its own pace, since one machine cannot keep that pace
for 1,000. Start-up is the first 10 s of that clock, in which all come to train, and the steady load is the next 10.
Each task also asks the coordinator once for its ClusterSpec, which is counted apart.
"""

import collections
import heapq
import json
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from rig import verdict

from support.yarn import idle_application
from yarn_bootstrap.agent import loop
from yarn_bootstrap.protocol import messages
from yarn_bootstrap.protocol.config import RunConfig, RunInfo
from yarn_bootstrap.protocol.messages import Container, DesiredState, Heartbeat, Phase, TaskState
from yarn_bootstrap.protocol.skein_app import SkeinStore
from yarn_bootstrap.supervisor.coordinator.service import Coordinator
from yarn_bootstrap.supervisor.loop import Supervisor

SECONDS = 10


class Counted:
    def __init__(self, store: SkeinStore) -> None:
        self._store, self.load = store, collections.Counter[str]()

    def __getattr__(self, method: str) -> Any:
        def call(*args: Any) -> Any:
            result = getattr(self._store, method)(*args)
            self.load.update(calls=1, bytes=len(json.dumps([args, result])))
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
        if self.state.step is not None:
            self.state.step = self.state.progress_count = self.state.progress_count + 1


class Granted:
    def __init__(self, containers: list[Container]) -> None:
        self.list = lambda: containers


def measure(tasks: int) -> dict[str, float]:
    with idle_application() as app, tempfile.TemporaryDirectory() as folder:
        store: Any = Counted(SkeinStore(app))
        roles = ["ps"] + ["worker"] * (tasks - 1)
        containers = [Container(f"{role}_{number}", role, "running") for number, role in enumerate(roles)]
        granted: Any = Granted(containers)
        coordinator, addresses, loads = Coordinator(), list[int](), []
        info = RunInfo("run", RunConfig("job", [f"--ckp_dir={folder}"], workers=tasks - 1), folder, False, "")
        supervisor, ask = Supervisor(info, store, granted, coordinator, {}), coordinator.methods("run")["cluster"]
        identities = [Heartbeat(role=role, index=messages.UNASSIGNED, host="node.example") for role in roles]
        agents = [
            loop.Agent(store, container.id, identity, Simulated(ask, addresses), 60, tasks)
            for container, identity in zip(containers, identities, strict=True)
        ]
        turns = [(number / tasks / 10, number) for number in range(tasks + 1)]  # the last is the supervisor's
        supervisor.begin(0)
        for end in (SECONDS, 2 * SECONDS):
            while turns[0][0] < end:
                now, number = turns[0]
                if number == tasks:
                    supervisor.tick(now, lambda status: None)
                else:
                    agents[number].tick(now)
                    agents[number].task.listen(0)
                heapq.heapreplace(turns, (now + [*agents[number : number + 1], supervisor][0].pause, number))
            status = supervisor.status()
            assert not status["restarts"] and sum(task["state"] == "running" for task in status["tasks"]) == tasks
            loads.append(store.load)
            store.load = collections.Counter()
        supervisor.close()
    each = {
        f"{what} for each task {when}": load[what] / tasks
        for when, load in zip(("to start", "in training"), loads, strict=True)
        for what in ("calls", "bytes")
    }
    figures = ", ".join(f"{value:,.0f} {name}" for name, value in each.items())
    print(f"{tasks} tasks: {figures}; {sum(addresses) / 1e6:.2f} MB of addresses", flush=True)
    return each


if __name__ == "__main__":
    few, many = measure(50), measure(1000)
    met = [verdict(f"{what}, 1,000 / 50", many[what] / few[what], 1) for what in few]
    sys.exit(int(not all(met)))

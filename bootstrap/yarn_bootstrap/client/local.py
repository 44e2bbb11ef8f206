"""Runs a job on this machine: the supervisor in this process, and a process in place of each container."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from yarn_bootstrap import storage
from yarn_bootstrap.agent.log_relay import Output
from yarn_bootstrap.agent.zygote import Zygote
from yarn_bootstrap.client import registry
from yarn_bootstrap.client.interrupts import Interrupts
from yarn_bootstrap.packaging import code as shipping
from yarn_bootstrap.packaging import provenance
from yarn_bootstrap.packaging.job_lookup import check_job, require_tensorflow
from yarn_bootstrap.protocol import job_args, messages, rpc
from yarn_bootstrap.protocol.addresses import LOCAL_HOST
from yarn_bootstrap.protocol.config import RUNS_FOLDER, Request
from yarn_bootstrap.protocol.messages import Container
from yarn_bootstrap.protocol.status import Status
from yarn_bootstrap.protocol.store import MemoryStore
from yarn_bootstrap.supervisor.coordinator.service import Coordinator
from yarn_bootstrap.supervisor.dashboards import Dashboards
from yarn_bootstrap.supervisor.loop import Supervisor
from yarn_bootstrap.supervisor.policy.machine import STOPPED, Policy
from yarn_bootstrap.ui import tensorboard
from yarn_bootstrap.ui.terminal import Display


@dataclass
class _Process:
    role: str
    process: subprocess.Popen[bytes]
    output: Output


class LocalContainers:
    def __init__(self, folder: Path, logs: Path, store: MemoryStore, zygote: Zygote) -> None:
        self._folder, self._logs, self._store, self._zygote = folder, logs, store, zygote
        self._processes: dict[str, _Process] = {}

    def add(self, role: str, size: int) -> None:
        container = f"{role}_{sum(each.role == role for each in self._processes.values())}"
        command = [sys.executable, "-P", "-m", "yarn_bootstrap", "container", "--local", str(self._folder), container]
        path = self._logs / f"{container}.log"
        with path.open("ab") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self._processes[container] = _Process(role, process, Output(path))

    def remove(self, container: str) -> None:
        self._processes[container].process.kill()
        self._processes[container].process.wait(30)

    def new_output(self, container: str, partial: bool) -> Sequence[str]:
        """What a container has printed since the last call. Without `partial`, a line waits for its end."""
        return self._processes[container].output.new_lines(partial)

    def close(self) -> None:
        for container in self._processes:
            self.remove(container)

    def list(self) -> list[Container]:
        self._zygote.revive()
        found = []
        for container, each in self._processes.items():
            if (code := each.process.poll()) is None:
                found.append(Container(container, each.role, "running", LOCAL_HOST))
                continue
            self._store.release(container)
            message = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
            found.append(Container(container, each.role, "ended", LOCAL_HOST, message=message))
        return found


def show_help(request: Request) -> NoReturn:
    """Let the job itself list its flags."""
    job = [request.job] if request.job.endswith(".py") else ["-m", request.job]
    os.execv(sys.executable, [sys.executable, *job, "--help"])


def run(request: Request, code: Sequence[str], interrupts: Interrupts) -> Status:
    """Block until the run is over. One interrupt stops it with a checkpoint, and a second at once."""
    require_tensorflow()
    if request.tensorboard:
        tensorboard.require()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="yarn-bootstrap-")))  # ours alone to open
        with interrupts.immediate():
            search = [*shipping.local_paths(code, folder), *([] if request.job.endswith(".py") else [str(Path.cwd())])]
            check_job(request.job, search)
            job_args.check_data(request.args, on_cluster=False)
            ckp_dir = job_args.path_flag(request.args, "ckp_dir", on_cluster=False)
            known = provenance.of_request(request, code, False, [str(Path.cwd())]) | provenance.of_environment()

        entry = registry.Entry(messages.new_local_id(), request.title, f"unix:{folder}/supervisor")
        logs = registry.home() / "logs" / entry.id
        logs.mkdir(mode=0o700, parents=True)
        import_log = stack.enter_context((logs / "tensorflow-import.log").open("ab"))
        zygote = Zygote(folder, import_log, search, request.task_variables)
        stack.callback(zygote.close)
        store, coordinator = MemoryStore(), Coordinator()
        stack.callback(rpc.Server(entry.address, store.methods() | coordinator.methods(entry.id)).close)
        containers = LocalContainers(folder, logs, store, zygote)
        stack.callback(containers.close)
        entry.save()

        default_dir = storage.qualify(f"{RUNS_FOLDER}/{entry.id}", on_cluster=False)
        run_info = request.run_info(entry.id, default_dir, False, entry.address)
        policy = Policy.of(request, start_hint=f"\n  Its log is in {logs}")
        display = stack.enter_context(Display())
        display.say(f"{entry.name} runs on this machine as {entry.id}")
        supervisor = Supervisor(run_info, entry.name, policy, store, containers, coordinator)
        supervisor.provenance.known = known
        dashboards = stack.enter_context(Dashboards(supervisor, request))
        slots: dict[str, tuple[str, int]] = {}

        def relay(status: Status, over: bool) -> None:
            slots.update({task["container"]: (task["role"], task["index"]) for task in status["tasks"]})
            for container, (role, index) in slots.items():
                coordinator.log.add(role, index, container, lines := containers.new_output(container, partial=over))
                for line in lines:
                    display.say(f"[{role} {index}] {line}")

        def watch(status: Status, over: bool = False) -> None:
            entry.update(ckp_dir=status["ckp_dir"], state=status["state"])
            relay(status, over)
            if status["state"] != "pending":
                display.show(status)
            if not over:
                dashboards.watch(status)
            if interrupts.count and not over:
                display.say_once("stopping, with a checkpoint if the job can save one; Ctrl-C again ends it at once")
                store.put(messages.STOP_KEY, True)
            if interrupts.count > 1:
                policy.outcome = policy.outcome or STOPPED

        status = supervisor.run(ckp_dir, watch, lambda: relay(supervisor.status(), over=True))
        watch(status, over=True)
        return status

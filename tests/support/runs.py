"""Drives the real command, as a user would."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

COMMAND = [sys.executable, "-m", "yarn_bootstrap"]
JOBS = Path(__file__).parents[1] / "jobs"
ON_NODE = ["--env", sys.executable]  # spares a test the packing and unpacking of TensorFlow


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def succeeded(self):
        assert (self.code, self.json["state"]) == (0, "succeeded"), self.err
        return self.json

    def failed(self, code=1):
        assert (self.code, self.json["state"]) == (code, "failed"), self.err
        assert self.json["error"] in self.err
        return self.json["error"]


def until(what, poll, seconds=180, every=0.2):
    deadline = time.monotonic() + seconds
    while not (found := poll()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(every)
    return found


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def children_of(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in files for child in file.read_text().split()]


def family_of(pid):
    return [member for child in children_of(pid) for member in (child, *family_of(child))]


class Started:
    """A process in the background, with its output in files."""

    def __init__(self, command, folder, env=None):
        self._out, self._err = folder / f"{id(self)}.out", folder / f"{id(self)}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=out, stderr=err, cwd=folder, env=os.environ | (env or {})
            )

    @property
    def err(self):
        return self._err.read_text()

    @property
    def out(self):
        return self._out.read_text()

    def result(self, seconds=360):
        return Result(self.process.wait(seconds), self.out, self.err)


class Live(Started):
    """A `run` or `submit` in the background, which a test can watch and disturb."""

    def __init__(self, command, folder, name, env=None):
        super().__init__(command, folder, env)
        self.name, self._run = name, None

    def status(self):
        from yarn_bootstrap.client import lookup, registry
        from yarn_bootstrap.protocol.status import blank

        entry = next((entry for entry in registry.entries() if entry.name == self.name), None)
        if not (entry and entry.address):
            return blank(None)
        self._run = self._run or lookup.connect(entry)
        self._run.entry = entry
        return self._run._live() or blank(entry.id)

    def until(self, what, holds, seconds=240):
        def poll():
            assert self.process.poll() is None, f"it ended before {what}:\n{self.err}"
            return holds(status := self.status()) and status

        return until(what, poll, seconds)

    def training(self, workers=None, restarts=0):
        """Waits until every worker takes steps, after so many restarts have been seen and recovered from."""

        def holds(status):
            running = [t for t in status["tasks"] if t["role"] == "worker" and t["state"] == "running" and t["step"]]
            recovered = [restart for restart in status["restart_log"] if restart["seconds"] is not None]
            return len(running) == (workers or status["wanted"].get("worker")) and len(recovered) >= restarts

        return self.until(f"training after {restarts} restarts", holds)

    def task(self, role, index):
        return next(task for task in self.status()["tasks"] if (task["role"], task["index"]) == (role, index))

    def agent(self, role, index):
        """In a local run, the process that stands for a task's container."""
        container = self.task(role, index)["container"].encode()
        commands = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in children_of(self.process.pid)}
        return next(pid for pid, command in commands.items() if container in command.split(b"\0"))

    def signal(self, role, index, number):
        os.kill(pid := self.task(role, index)["pid"], number)
        return pid


class User:
    """Runs commands in one folder. `close` ends whatever they left running."""

    def __init__(self, folder):
        self.folder, self.env, self._started = folder, {}, []

    def start(self, *command, env=None):
        self._started.append(Started(command, self.folder, self.env | (env or {})))
        return self._started[-1]

    def __call__(self, *args, env=None):
        """Runs a command with --json."""
        split = args.index("--") if "--" in args else len(args)
        return self.start(*COMMAND, *args[:split], "--json", *args[split:], env=env).result()

    def launch(self, verb, *args, env=None):
        name = f"run-{len(self._started)}"
        self._started.append(
            Live([*COMMAND, verb, "--json", "--name", name, *args], self.folder, name, self.env | (env or {}))
        )
        return self._started[-1]

    def close(self):
        for started in self._started:
            for _ in range(3):  # a second signal makes `submit` kill its application
                if started.process.poll() is None:
                    started.process.terminate()
                    time.sleep(1)
            try:
                started.process.wait(30)
            finally:
                started.process.kill()

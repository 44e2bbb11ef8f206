"""A process that imports TensorFlow once, does nothing else with it, and forks a task on request.

A restart then costs no import, and all tasks of a local run share one. multiprocessing's forkserver does the same,
but serves only the process that started it.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

from yarn_bootstrap.cluster import link

_PR_SET_PDEATHSIG = 1


class Zygote:
    """Starts the zygote and keeps it alive. It ends, with all its tasks, when this process does."""

    def __init__(
        self, folder: Path, log: IO[bytes] | None = None, search: Sequence[str] = (), variables: Mapping[str, str] = {}
    ) -> None:
        self.path = str(folder / "zygote")
        self._log = log
        self._env = os.environ | dict(variables)
        if search:
            self._env["PYTHONPATH"] = os.pathsep.join(filter(None, [*search, self._env.get("PYTHONPATH")]))
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(self.path)
        self._listener.listen(1024)  # requests wait here while TensorFlow is imported
        self._process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-m", "yarn_bootstrap.training.task", str(self._listener.fileno())]
        return subprocess.Popen(
            command,
            env=self._env,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[self._listener.fileno()],
            start_new_session=self._log is not None,  # locally, out of reach of the terminal's Ctrl-C
        )

    def revive(self) -> str:
        if self._process.poll() is not None:
            self._process = self._start()
        return self.path

    def close(self) -> None:
        self._process.terminate()
        try:
            self._process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._listener.close()


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _kill(pid: int) -> None:
    """End a task and whatever it started."""
    with contextlib.suppress(ProcessLookupError):  # all of them have ended already
        os.killpg(pid, signal.SIGKILL)


def serve(listener: socket.socket, run_task: Callable[[dict[str, Any], list[int]], NoReturn]) -> None:
    """Fork a task for each connection, tell its pid and later its exit code, and kill it if the caller hangs up."""
    callers: dict[int, socket.socket | None] = {}
    wake, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    while True:
        sockets = [listener, wake, *filter(None, callers.values())]
        ready = select.select([sys.stdin, *sockets], [], [])[0]
        if sys.stdin in ready or (wake in ready and signal.SIGTERM in wake.recv(4096)):
            break
        for pid, caller in list(callers.items()):
            if caller and caller in ready:
                _kill(pid)
                caller.close()
                callers[pid] = caller = None
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                _kill(pid)
                del callers[pid]
                if caller:
                    _tell(caller, code=os.waitstatus_to_exitcode(status))
                    caller.close()
        if listener in ready:
            caller = listener.accept()[0]
            request, files, _, _ = socket.recv_fds(caller, link.MESSAGE_BYTES, 4)
            if not request:
                caller.close()
                continue
            if (pid := os.fork()) == 0:
                os.setpgid(0, 0)
                die_with_parent()
                signal.set_wakeup_fd(-1)
                for number in (signal.SIGCHLD, signal.SIGTERM):
                    signal.signal(number, signal.SIG_DFL)
                for inherited in (*sockets, waker, caller):
                    inherited.close()
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                run_task(json.loads(request), files)
            os.setpgid(pid, pid)  # here too, so that it holds whichever of us runs first
            for file in files:
                os.close(file)
            callers[pid] = caller
            _tell(caller, pid=pid)
    for pid in callers:
        _kill(pid)
    for pid in callers:
        os.waitpid(pid, 0)


def _tell(caller: socket.socket, **news: int) -> None:
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # it has hung up, which the loop will see
        caller.send(json.dumps(news).encode())

"""The zygote's loop, which forks a task for each agent that asks."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from yarn_bootstrap.protocol import ipc
from yarn_bootstrap.protocol.ipc import die_with_parent


def _kill(pid: int) -> None:
    """End a task and whatever it started."""
    with contextlib.suppress(ProcessLookupError):  # all of them have ended already
        os.killpg(pid, signal.SIGKILL)


def serve(listener: socket.socket, run_task: Callable[[dict[str, Any], list[int]], NoReturn]) -> None:
    """Fork a task for each connection, tell its pid and later its exit code, and kill it if the caller hangs up."""
    callers: dict[int, socket.socket | None] = {}
    ipc.adopt_orphans()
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
                callers[pid] = None
        for pid, status in _ended_children():
            if pid in callers:
                _kill(pid)
            if caller := callers.pop(pid, None):
                _tell(caller, code=os.waitstatus_to_exitcode(status))
                caller.close()
        if not callers:  # until then, an orphan may be of use to a task
            _kill_children()
        if listener in ready:
            caller = listener.accept()[0]
            request, files, _, _ = socket.recv_fds(caller, ipc.MESSAGE_BYTES, 4)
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
    while _kill_children():  # the children of each come to us next. Whoever started us bounds this
        os.wait()


def _ended_children() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):  # there are none
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended


def _kill_children() -> bool:
    """Also those that have left their task's process group. Returns whether there were any."""
    found = False
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # ended, or another user's
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                os.kill(int(stat.parent.name), signal.SIGKILL)
                found = True
    return found


def _tell(caller: socket.socket, **news: int) -> None:
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # it has hung up, which the loop will see
        caller.send(json.dumps(news).encode())

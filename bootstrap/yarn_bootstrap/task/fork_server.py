"""The zygote's loop, which forks a task for each agent that asks."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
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
    for pid in callers:
        os.waitpid(pid, 0)


def _tell(caller: socket.socket, **news: int) -> None:
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # it has hung up, which the loop will see
        caller.send(json.dumps(news).encode())

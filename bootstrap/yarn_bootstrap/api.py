"""The commands as functions, for notebooks and schedulers. Importing this loads no TensorFlow.

A keyword is the command's flag of that name, as in a settings file. Each function returns the run's status, which is
what `--json` prints, and raises a BootstrapError where the command would exit with an error.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from yarn_bootstrap.cli import login, main, settings
from yarn_bootstrap.errors import BootstrapError
from yarn_bootstrap.protocol.status import Status

__all__ = ["RunFailed", "logs", "run", "scale", "status", "stop", "submit", "wait"]

Job = str | os.PathLike[str] | None
Args = Sequence[object] | Mapping[str, object]


class RunFailed(BootstrapError):
    """The run has failed, or was stopped."""

    def __init__(self, status: Status) -> None:
        super().__init__(status)  # so that it survives pickling, as schedulers need
        self.status, self.exit_code = status, status["exit_code"]

    def __str__(self) -> str:
        return str(self.status["error"] or f"{self.status['id']} was stopped")


def submit(job: Job = None, args: Args = (), **flags: Any) -> Status:
    """Train on YARN, and block until the run has succeeded, or with `detach=True` until it has started."""
    return _unless_failed(_perform("submit", job, flags, args))


def run(job: Job = None, args: Args = (), **flags: Any) -> Status:
    """Train on this machine, and block until the run has succeeded."""
    return _unless_failed(_perform("run", job, flags, args))


def wait(run: str, **flags: Any) -> Status:
    """Block until the run has succeeded."""
    return _unless_failed(_perform("wait", run, flags))


def status(run: str, **flags: Any) -> Status:
    return _perform("status", run, flags)


def stop(run: str, **flags: Any) -> Status:
    """Block until the run is over. Idempotent."""
    return _perform("stop", run, flags)


def scale(run: str, workers: int, **flags: Any) -> Status:
    return _perform("scale", run, flags | {"workers": workers})


def logs(run: str, **flags: Any) -> list[dict[str, Any]]:
    return list(_perform("logs", run, flags)["lines"])


def _perform(command: str, subject: Job, flags: Mapping[str, Any], job_args: Args = ()) -> dict[str, Any]:
    parser, module = main.parser_of(command)
    own = [*settings.to_flags(parser, flags), *([] if subject is None else ["--", os.fspath(subject)])]
    args = main.parse_own(parser, own, settings.to_job_args(job_args))
    with login.applied(args):
        return dict(module.perform(args))


def _unless_failed(status: Status) -> Status:
    if status.get("state") in ("failed", "stopped"):
        raise RunFailed(status)
    return status

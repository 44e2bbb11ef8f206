"""Why a master ended before it could say so itself. Skein passes on only the exit code of its script."""

import logging
import re
import shlex
import time
from typing import Any

from yarn_bootstrap.client import yarn_logs
from yarn_bootstrap.errors import BootstrapError, ClusterError, UsageError

NO_PYTHON, NO_PACKAGE, OLD_GLIBC = 86, 87, 89
LOG_TRIES, LOG_SECONDS = 3, 3  # YARN gathers the logs a little after the end
_MARK = "cannot start: "


def checks(python: str) -> str:
    """The lines of a master's script that try its Python. Once gRPC loads, the master can report for itself."""
    quoted = shlex.quote(python)
    return (
        f"[ -x {quoted} ] || exit {NO_PYTHON}\n"
        f"said=$({quoted} -c 'import yarn_bootstrap, grpc' 2>&1) || {{\n"
        f'  echo "$said"; echo "{_MARK}$(echo "$said" | tail -1) (the node has $(getconf GNU_LIBC_VERSION))"\n'
        f"  case $said in *GLIBC*) exit {OLD_GLIBC};; *) exit {NO_PACKAGE};; esac\n"
        "}\n"
    )


def explain(report: Any, python: str) -> BootstrapError | None:
    """From YARN's report of an application that has failed."""
    text, host = report.diagnostics, report.host
    if f"exit code {NO_PYTHON}," in text:
        return UsageError(f"{host} has no {python}.\n  Check --env.")
    if f"exit code {NO_PACKAGE}," in text:
        advice = "Install it there, or leave out --env." if python.startswith("/") else "Pack the environment again."
        return UsageError(f"{python} on {host} cannot import yarn_bootstrap{_loader_error(report.id)}\n  {advice}")
    if f"exit code {OLD_GLIBC}," in text:
        return UsageError(
            f"{python} was built for a newer glibc than {host} has{_loader_error(report.id)}\n"
            "  Make the environment with conda, or on a machine like the nodes. Or pick newer nodes by --node-label."
        )
    if used := re.search(r"(?is)beyond (?:the ')?(\w+)'? memory limit.*?(Current usage.*?)\. Killing", text):
        return ClusterError(
            f"YARN killed the master for {used[1].lower()} memory. {used[2]}.\n  Raise --master-memory."
        )
    return None


def _loader_error(app_id: str) -> str:
    for _ in range(LOG_TRIES):
        try:
            said = [line.text for line in yarn_logs.lines(app_id) if line.text.startswith(_MARK)]
        except ClusterError as error:
            logging.debug("%s", error)
        else:
            if said:
                return f": {said[-1].removeprefix(_MARK)}"
        time.sleep(LOG_SECONDS)
    return f". The cause is in the master's log: yarn-bootstrap logs {app_id}"

"""The logs that YARN has gathered of an application's containers."""

import re
import shutil
from collections.abc import Iterator

from yarn_bootstrap.errors import ClusterError
from yarn_bootstrap.protocol.messages import MASTER
from yarn_bootstrap.rundir.logs import Line
from yarn_bootstrap.waiting import run_program

YARN_SECONDS = 300
CONTAINER_LOG = re.compile(r"(ps|worker|evaluator)(\.[\w.]+?)?(?:_(\d+))?\.log")


def lines(run_id: str) -> Iterator[Line]:
    """For a run that ended before its supervisor began."""
    command = ["yarn", "logs", "-applicationId", run_id]
    if not shutil.which("yarn"):
        raise ClusterError(f"only YARN has the logs of {run_id}. On a machine with Hadoop: {' '.join(command)}")
    done = run_program(command, YARN_SECONDS)
    files = re.findall(r"^LogType:(\S+\.log)\n.*?^Log ?Contents:\n(.*?)^End of LogType:\1", done.stdout, re.M | re.S)
    if not files:
        said = (done.stderr + done.stdout).strip().splitlines()[-1:] or ["nothing"]
        raise ClusterError(f"YARN has no logs of {run_id}, or not yet. It says: {said[0]}")
    counts: dict[str, int] = {}
    for name, content in files:
        role = match[1] if (match := CONTAINER_LOG.fullmatch(name)) else MASTER
        index = counts[role] = 0 if role == MASTER else counts.get(role, -1) + 1
        yield from (Line(0, role, index, name, text) for text in content.strip().splitlines())

"""`--mlflow`: logs runs that are over. A process of its own talks to the server, so that it can be given up."""

import importlib.util
import json
import logging
import os
import re
import sys
from collections.abc import Sequence

from yarn_bootstrap import extras
from yarn_bootstrap.errors import BootstrapError
from yarn_bootstrap.progress import say
from yarn_bootstrap.protocol.commands import Tracking
from yarn_bootstrap.protocol.status import LIVE_STATES, Status
from yarn_bootstrap.waiting import run_program

RUN_SECONDS = 600  # for each, with its export
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # MLflow's own seven take four minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def require(given: Tracking) -> None:
    if given.mlflow and not importlib.util.find_spec("mlflow"):
        raise extras.missing("mlflow-skinny", "mlflow", "--mlflow")


def log(given: Tracking, statuses: Sequence[Status]) -> None:
    """Whatever goes wrong costs only a warning."""
    if not given.mlflow:
        return
    for live in (status for status in statuses if status["state"] in LIVE_STATES):
        logging.warning("%s is not logged to MLflow, since it is not over", live["id"])
    if not (over := [status for status in statuses if status["state"] not in LIVE_STATES]):
        return
    env, seconds = _DEFAULTS | os.environ | {"MLFLOW_TRACKING_URI": given.mlflow}, RUN_SECONDS * len(over)
    command = [sys.executable, "-P", "-m", f"{__package__}.tracking_upload"]
    try:
        done = run_program(command, seconds, "the server", input=json.dumps(over), env=env)
        cause = done.returncode and (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
    except (BootstrapError, OSError, KeyboardInterrupt) as error:
        cause = str(error) or "interrupted"
    what = over[0]["id"] if len(over) == 1 else f"{len(over):,} runs"
    if cause:
        again = f"yarn-bootstrap compare {over[0]['id'] if len(over) == 1 else 'RUN...'} --mlflow URI"
        text = f"cannot log {what} to MLflow at {given.mlflow}: {cause}"
        logging.warning("%s\n  To try again: %s", _without_passwords(text)[:600], again)
    else:
        say(_without_passwords(f"logged {what} to MLflow at {given.mlflow}"))


def _without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)

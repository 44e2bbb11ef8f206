"""Sweeps of tests/jobs/tuned.py, and a real MLflow server."""

import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys

from support.runs import JOBS, until
from support.web import free_port, get
from yarn_bootstrap import api
from yarn_bootstrap.minicluster.jars import cache_folder

SWEEP = ["sweep", JOBS / "tuned.py", "--name=lr", "--metric=test_accuracy", "--workers=1"]


def states(result):
    return [trial["state"] for trial in result["trials"]]


def training(*names):
    def holds():
        return {row["name"] for row in api.runs() if row["state"] == "running" and row["global_step"]} >= set(names)

    until(f"{names} to train", holds, 300, every=1)


def _mlflow():
    """In an environment of its own, since the server pins libraries that we need newer."""
    version = importlib.metadata.version("mlflow-skinny")
    venv = cache_folder() / f"mlflow-{version}"
    if not (venv / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True, timeout=120)
        subprocess.run([venv / "bin/pip", "install", "-q", f"mlflow=={version}"], check=True, timeout=1200)
        (venv / "ready").touch()
    return venv / "bin/mlflow"


@contextlib.contextmanager
def mlflow_server(folder):
    port, program = free_port(), _mlflow()
    command = [program, "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    env = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    env["PATH"] = f"{program.parent}:{env['PATH']}"
    with (folder / "mlflow.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True)

    def is_up():
        assert server.poll() is None, (folder / "mlflow.log").read_text()
        with contextlib.suppress(OSError):
            return get(f"http://127.0.0.1:{port}/health")

    try:
        until("MLflow's server", is_up)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait(30)

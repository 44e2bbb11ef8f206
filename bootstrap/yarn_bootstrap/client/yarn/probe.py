"""`doctor --deep`: a container that tries the environment, glibc and HDFS on a node. It runs `main`."""

import json
import platform
import re
import shlex
import sys
import uuid
from collections.abc import Callable
from typing import Any

import skein

from yarn_bootstrap import storage
from yarn_bootstrap.client.yarn import master_exit, preflight, spec
from yarn_bootstrap.client.yarn.driver import Driver
from yarn_bootstrap.errors import BootstrapError, ClusterError, UsageError
from yarn_bootstrap.packaging.code import prepare_code
from yarn_bootstrap.packaging.environment import prepare_environment
from yarn_bootstrap.packaging.site_files import prepare_site
from yarn_bootstrap.protocol.config import Placement, RunConfig
from yarn_bootstrap.protocol.skein_app import Application, own_host
from yarn_bootstrap.waiting import run_program, wait_for

GLIBC = "2.28"  # what pyarrow's wheel needs
OLD_GLIBC = 88  # an exit code, like those of `master_exit`
IMPORT_SECONDS = 300

Finding = dict[str, Any]


def finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return {"name": name, "ok": True, "detail": check(), "remedy": None}
    except (BootstrapError, OSError) as error:
        detail, _, remedy = str(error).rpartition("\n  ") if "\n  " in str(error) else (str(error), "", "")
        code = getattr(error, "exit_code", BootstrapError.exit_code)
        return {"name": name, "ok": False, "detail": detail, "remedy": remedy or None, "exit_code": code}


def on_a_node(driver: Driver, placement: Placement, seconds: float) -> list[Finding]:
    cache = storage.qualify(preflight.CACHE_FOLDER, on_cluster=True)
    code, environment = prepare_code(None, [], True, cache, False), prepare_environment(placement.env, cache, False)
    oldest = f"$({{ echo {GLIBC}; getconf GNU_LIBC_VERSION | cut -d' ' -f2; }} | sort -V | head -1)"
    script = f'[ "{oldest}" = {GLIBC} ] || exit {OLD_GLIBC}\n'
    script += spec.master_prelude(environment, code, RunConfig().task_variables)
    script += f"exec {shlex.quote(environment.python)} -m yarn_bootstrap.launch.probe {shlex.quote(cache)}\n"
    master = skein.Master(
        skein.Resources(preflight.DEFAULT_MIB, 1), script, spec.archives(environment, code, prepare_site(cache, False))
    )
    app_id = driver.client.submit(spec.application("doctor", placement, master=master))

    def ended() -> Any:
        report = driver.client.application_report(app_id)
        return str(report.final_status) != "UNDEFINED" and report

    try:
        report = wait_for(f"the container of {app_id}. The queue may be full", ended, seconds, 0.5)
    except BaseException:
        driver.kill(app_id)
        raise
    if str(report.final_status) == "SUCCEEDED":
        return list(json.loads(report.diagnostics))
    if f"exit code {OLD_GLIBC}," in report.diagnostics:
        remedy = "Use --node-label to choose newer nodes, or give --env an environment from conda."
        raise UsageError(f"{report.host} has a glibc older than {GLIBC}, which pyarrow's wheel needs.\n  {remedy}")
    if cause := master_exit.explain(report, environment.python):
        raise cause
    raise ClusterError(f"the container failed: {report.diagnostics.strip()}\n  See: yarn-bootstrap logs {app_id}")


def _tensorflow() -> str:
    """In a process of its own, since it crashes on a processor without AVX."""
    code = (
        "import tensorflow as tf; from yarn_bootstrap.storage import plugin; plugin.register(); print(tf.__version__)"
    )
    done = run_program([sys.executable, "-c", code], IMPORT_SECONDS, "TensorFlow's import")
    if done.returncode:
        said = (re.findall(r"^\w*Error.*", done.stderr, re.M) or [f"exit code {done.returncode}"])[-1]
        remedy = "Leave out --env to ship this environment. TensorFlow also needs a processor with AVX."
        raise UsageError(f"{sys.executable} on {own_host()} cannot import TensorFlow: {said}\n  {remedy}")
    return f"Python {platform.python_version()} and TensorFlow {done.stdout.strip()} on {own_host()}"


def _hdfs(folder: str) -> str:
    uri = storage.join(folder, f".probe-{uuid.uuid4().hex}")
    try:
        storage.write_bytes(uri, b"probe")
        storage.read_bytes(uri)
        storage.remove(uri)
    except OSError as error:
        remedy = "Containers use this machine's Hadoop settings, so the addresses in those must hold on the nodes too."
        raise ClusterError(f"{own_host()} cannot use HDFS: {error}\n  {remedy}") from error
    return f"{own_host()} wrote and read a file"


def main(cache: str) -> None:
    findings = [
        finding("glibc on a node", lambda: platform.libc_ver()[1]),
        finding("environment on a node", _tensorflow),
        finding("HDFS on a node", lambda: _hdfs(cache)),
    ]
    Application.from_current().shutdown("SUCCEEDED", json.dumps(findings))

"""Sends a run to YARN, and follows it."""

import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import skein

from yarn_bootstrap import storage
from yarn_bootstrap.cluster import record
from yarn_bootstrap.cluster.status import Status
from yarn_bootstrap.errors import ClusterError, UsageError
from yarn_bootstrap.launch import paths, registry, spec
from yarn_bootstrap.launch.code import local_paths, prepare_code
from yarn_bootstrap.launch.display import Display
from yarn_bootstrap.launch.driver import Driver
from yarn_bootstrap.launch.environment import prepare_environment
from yarn_bootstrap.launch.interrupts import Interrupts
from yarn_bootstrap.launch.local import require_tensorflow
from yarn_bootstrap.launch.request import Request, check_job
from yarn_bootstrap.launch.runs import Run

CACHE_FOLDER = ".yarn-bootstrap/cache"  # in the user's home on the default file system
POLL_SECONDS = 0.5
OUTAGE_SECONDS = 600  # that a follower sits through, when neither the run nor its record nor YARN answers


def check(request: Request, code: Sequence[str], env: str | None) -> None:
    """Refuse what is sure to fail, before anything is uploaded."""
    with tempfile.TemporaryDirectory() as scratch:
        # Whether another environment has a module, only the master can tell.
        check_job(request.job, local_paths(code, Path(scratch)), may_be_absent=bool(env))
    if not env:
        require_tensorflow()
    paths.check_data(request.args, on_cluster=True)
    if ckp_dir := paths.path_flag(request.args, "ckp_dir", on_cluster=True):
        record.refuse_if_live(ckp_dir, record.find(ckp_dir))


def prepare(
    request: Request, placement: spec.Placement, code: Sequence[str], env: str | None, dry_run: bool
) -> tuple[skein.ApplicationSpec, str]:
    """Upload what the cluster lacks, unless it is a dry run. Returns the spec, and the Python that it runs."""
    for role in placement.memory:
        spec.memory_sizes(role, placement)
    cache = storage.qualify(CACHE_FOLDER, on_cluster=True)
    job_file = Path(request.job) if request.job.endswith(".py") else None
    code_uri = prepare_code(job_file, code, True, cache, dry_run)
    environment = prepare_environment(env, cache, dry_run)
    return spec.build(request, placement, environment, code_uri), environment.python


def check_nodes(driver: Driver, application: skein.ApplicationSpec) -> None:
    """YARN accepts a request that no node can meet, and fails it only later."""
    nodes = driver.client.get_nodes(["RUNNING"])
    for name, service in application.services.items():
        wanted = service.resources
        fits = [n.total_resources.memory >= wanted.memory and n.total_resources.vcores >= wanted.vcores for n in nodes]
        if service.instances and nodes and not any(fits):
            raise UsageError(f"no node has the {wanted.memory} MiB and {wanted.vcores} cores that a {name} asks for")


def send(driver: Driver, application: skein.ApplicationSpec, python: str) -> Run:
    entry = registry.Entry(driver.client.submit(application), application.name, python=python)
    print(f"{entry.name} is submitted as {entry.id}", file=sys.stderr)
    entry.save()
    return Run(entry, driver)


def follow(run: Run, interrupts: Interrupts, allocation_timeout: float, detach: bool = False) -> Status:
    """Block until the run is over. One interrupt stops it with a checkpoint, and a second kills it.

    With `detach`, return as soon as its master answers, so that later commands know where that is.
    """
    try:
        return _follow(run, interrupts, allocation_timeout, detach)
    except Exception:
        if run.entry.state in record.LIVE_STATES:
            print(f"{run.entry.id} may still run. To end it: yarn-bootstrap stop {run.entry.id}", file=sys.stderr)
        raise


def _follow(run: Run, interrupts: Interrupts, allocation_timeout: float, detach: bool) -> Status:
    began = answered_at = time.monotonic()
    with Display() as display:
        while True:
            try:
                if interrupts.count > 1:
                    display.say_once(f"killing {run.entry.id}")
                    run.kill()
                elif interrupts.count:
                    display.say_once(f"stopping {run.entry.id}, with a checkpoint; Ctrl-C again kills it at once")
                    run.ask_to_stop()
                status = run.status()
                answered_at = time.monotonic()
            except ClusterError as error:
                if interrupts.count > 1 or time.monotonic() - answered_at > OUTAGE_SECONDS:
                    raise
                display.say_once(f"{error}; trying again")
                time.sleep(POLL_SECONDS)
                continue
            display.show(status)
            if status["state"] not in record.LIVE_STATES:
                break
            if detach and not interrupts.count and (run.entry.address or time.monotonic() - began > 30):
                return status
            if not (status["wanted"] or run.entry.address) and time.monotonic() - began > allocation_timeout:
                run.kill()
                run.entry.update(state="failed")
                raise ClusterError(
                    f"YARN did not start the master of {run.entry.id} in {allocation_timeout:g} s"
                    " (--allocation-timeout), so it was withdrawn. The queue may be full."
                )
            time.sleep(POLL_SECONDS)
    run.await_yarn()
    return status

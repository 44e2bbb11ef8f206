"""Sends a run to YARN."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import skein

from yarn_bootstrap import storage
from yarn_bootstrap.client import registry
from yarn_bootstrap.client.follow import follow
from yarn_bootstrap.client.run import Run
from yarn_bootstrap.client.yarn import preflight, spec
from yarn_bootstrap.client.yarn.driver import Driver
from yarn_bootstrap.client.yarn.preflight import CACHE_FOLDER
from yarn_bootstrap.errors import ClusterError, UsageError
from yarn_bootstrap.packaging import provenance
from yarn_bootstrap.packaging.code import local_paths, prepare_code
from yarn_bootstrap.packaging.environment import prepare_environment
from yarn_bootstrap.packaging.job_lookup import check_job, require_tensorflow
from yarn_bootstrap.protocol import job_args
from yarn_bootstrap.protocol.config import Request
from yarn_bootstrap.rundir import record
from yarn_bootstrap.ui import tensorboard

__all__ = ["check", "check_directory", "check_nodes", "follow", "prepare", "send"]


def check(request: Request, code: Sequence[str], env: str | None) -> dict[str, int]:
    """Refuse what is sure to fail, before anything is uploaded. Returns the sizes of the input files."""
    with tempfile.TemporaryDirectory() as scratch:
        # Whether another environment has a module, only the master can tell.
        check_job(request.job, local_paths(code, Path(scratch)), may_be_absent=bool(env))
    if not env:
        require_tensorflow()
    if not env and request.tensorboard:
        tensorboard.require()
    return job_args.check_data(request.args, on_cluster=True)


def check_directory(request: Request) -> None:
    if ckp_dir := job_args.path_flag(request.args, "ckp_dir", on_cluster=True):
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
    known = provenance.of_request(request, code, on_cluster=True)
    known["archives"] = {"code": code_uri, "environment": environment.archive}
    return spec.build(request, placement, environment, code_uri, known), environment.python


def check_nodes(driver: Driver, application: skein.ApplicationSpec) -> None:
    """YARN accepts a request that no node can meet, and fails it only later."""
    every = driver.client.get_nodes(["RUNNING"])
    for name, service in application.services.items() if every else ():
        wanted, label = service.resources, service.node_label
        nodes = [node.total_resources for node in every if not label or label in node.labels]
        labelled = f" with the label {label}" if label else ""
        if not nodes:
            known = ", ".join(sorted({each for node in every for each in node.labels})) or "none"
            raise UsageError(f"there is no running node{labelled}. The labels here are: {known}")
        if service.instances and not any(n.memory >= wanted.memory and n.vcores >= wanted.vcores for n in nodes):
            size = f"{wanted.memory} MiB and {wanted.vcores} cores"
            raise UsageError(f"no node{labelled} has the {size} that a {name} asks for")
        if wanted.gpus > max(node.gpus for node in nodes):
            raise UsageError(
                f"no node{labelled} has {wanted.gpus} of yarn.io/gpu, as --gpus asks.\n"
                "  If the cluster has GPUs, its resource-types.xml must be in this machine's HADOOP_CONF_DIR too."
            )


def send(driver: Driver, application: skein.ApplicationSpec, python: str) -> Run:
    try:
        app_id = driver.client.submit(application)
    except ClusterError as error:
        if "queue" in str(error).lower():
            preflight.queue(driver.client, application.queue)  # only now, since a scheduler may make or map a queue
        raise
    entry = registry.Entry(app_id, application.name, python=python)
    print(f"{entry.name} is submitted as {entry.id}", file=sys.stderr)
    entry.save()
    return Run(entry, driver)

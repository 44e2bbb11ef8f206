"""Builds the Skein spec that `submit` sends. yarn-app/ymnist.yaml is the same, written by hand."""

import dataclasses
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import skein

from yarn_bootstrap.cluster.messages import ROLES, Limits
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.launch import paths
from yarn_bootstrap.launch.environment import Environment
from yarn_bootstrap.launch.request import Request
from yarn_bootstrap.storage import hadoop_conf

MASTER_MIB = 1024  # for Skein's JVM and the supervisor
GROWTH = 4  # the default cap on a task's memory, as a multiple of what was asked for
NO_PYTHON, NO_PACKAGE = 86, 87  # exit codes of the master's script, which Skein passes on when nothing else can speak


@dataclass(frozen=True)
class Placement:
    """What to ask of YARN. Memory is in MiB."""

    memory: Mapping[str, int]
    cores: Mapping[str, int]
    max_memory: int | None = None
    queue: str = "default"


def memory_sizes(role: str, placement: Placement) -> list[int]:
    """What a task starts with, and then twice as much each time YARN kills it, up to the cap."""
    largest = hadoop_conf.load(("yarn-site.xml",)).get("yarn.scheduler.maximum-allocation-mb")
    sizes = [placement.memory[role]]
    if largest and sizes[0] > int(largest):
        raise UsageError(f"--{role}-memory is {sizes[0]} MiB, but the largest container here has {largest} MiB")
    cap = min(placement.max_memory or GROWTH * sizes[0], int(largest or placement.max_memory or 8192))  # YARN's default
    while sizes[-1] < cap:
        sizes.append(min(2 * sizes[-1], cap))
    return sizes


def build(request: Request, placement: Placement, environment: Environment, code: str | None) -> skein.ApplicationSpec:
    archives = {"environment": environment.archive, "code": code}
    # Private, so that each node keeps them for this user's next application.
    files = {name: skein.File(uri, "archive", "private") for name, uri in archives.items() if uri}
    python = shlex.quote(environment.python)
    prelude = 'export PYTHONPATH="$PWD/code/lib"\n' if code else ""
    job = f"code/job/{Path(request.job).name}" if request.job.endswith(".py") else request.job
    master = shlex.join(["master", job, *_supervisor_flags(request), "--", *request.args])
    checks = f"[ -x {python} ] || exit {NO_PYTHON}\n{python} -c 'import yarn_bootstrap' || exit {NO_PACKAGE}\n"
    services = {
        role + (f".{mib}MiB" if step else ""): skein.Service(
            resources=skein.Resources(mib, placement.cores[role]),
            script=f"{prelude}exec {python} -m yarn_bootstrap container\n",
            instances=0 if step else request.counts[role],
            files=files,
            allow_failures=True,
        )
        for role in ROLES
        if request.counts[role]
        for step, mib in enumerate(memory_sizes(role, placement))
    }
    return skein.ApplicationSpec(
        name=request.title,
        queue=placement.queue,
        tags={"yarn-bootstrap"},
        max_attempts=2,
        file_systems=_file_systems(request),
        services=services,
        master=skein.Master(
            resources=skein.Resources(MASTER_MIB, 1),
            script=f"{prelude}{checks}exec {python} -m yarn_bootstrap {master}\n",
            files=files,
        ),
    )


def _supervisor_flags(request: Request) -> list[str]:
    defaults = dataclasses.asdict(Limits()) | {"min_workers": None}
    values = dataclasses.asdict(request.limits) | {"min_workers": request.min_workers}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value != defaults[name]]
    return flags + [f"--{name}" for name in ("plain", "chief") if getattr(request, name)]


def _file_systems(request: Request) -> list[str]:
    """Those that need a delegation token, beside the default one."""
    named = [
        paths.path_flag(request.args, name, True) or "" for name in ("ckp_dir", "data_dir", "eval_data", "export_dir")
    ]
    roots = {"/".join(uri.split("/")[:3]) for uri in ",".join(named).split(",") if uri.startswith("hdfs://")}
    return sorted(roots - {hadoop_conf.default_fs().rstrip("/")})

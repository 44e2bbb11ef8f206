"""Builds the Skein spec that `submit` sends. yarn-app/ymnist.yaml is the same, written by hand."""

import dataclasses
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import skein

from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.packaging import provenance
from yarn_bootstrap.packaging.environment import Environment
from yarn_bootstrap.protocol.config import Limits, Request
from yarn_bootstrap.protocol.messages import ROLES, WORKER
from yarn_bootstrap.protocol.skein_app import LINKS_ENV
from yarn_bootstrap.storage import hadoop_conf, hadoop_user

MASTER_MIB = 1024  # for Skein's JVM and the supervisor
TENSORBOARD_MIB = 512
GROWTH = 4  # the default cap on a task's memory, as a multiple of what was asked for
NO_PYTHON, NO_PACKAGE = 86, 87  # exit codes of the master's script, which Skein passes on when nothing else can speak
_FILE_SYSTEM = re.compile(r"\b(?:hdfs|viewfs)://[\w.:\[\]-]+(?![\w@{$])")


@dataclass(frozen=True)
class Placement:
    """What to ask of YARN. Memory is in MiB."""

    memory: Mapping[str, int]
    cores: Mapping[str, int]
    max_memory: int | None = None
    queue: str = "default"
    node_label: str = ""
    worker_node_label: str = ""
    tags: Sequence[str] = ()
    files: Mapping[str, skein.File] = field(default_factory=dict)
    file_systems: Sequence[str] = ()  # beside those that the job's arguments name
    viewers: Sequence[str] = ()  # users, @groups or *
    modifiers: Sequence[str] = ()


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


def build(
    request: Request,
    placement: Placement,
    environment: Environment,
    code: str | None,
    known: Mapping[str, Any] | None = None,
) -> skein.ApplicationSpec:
    """`made_of` is for the run's record."""
    files, python = archives(environment, code) | dict(placement.files), shlex.quote(environment.python)
    job = f"code/job/{Path(request.job).name}" if request.job.endswith(".py") else request.job
    master = shlex.join(["master", job, *_supervisor_flags(request), "--", *request.args])
    variables = request.task_variables | ({provenance.VARIABLE: json.dumps(known)} if known else {})
    services = {
        role + (f".{mib}MiB" if step else ""): skein.Service(
            resources=skein.Resources(mib, placement.cores[role], gpus=request.gpus * (role == WORKER)),
            script=f"{_exports(code, request.task_variables)}exec {python} -m yarn_bootstrap container\n",
            instances=0 if step else request.counts[role],
            files=files,
            allow_failures=True,
            node_label=(role == WORKER and placement.worker_node_label) or placement.node_label,
        )
        for role in ROLES
        if request.counts[role]
        for step, mib in enumerate(memory_sizes(role, placement))
    }
    named = _FILE_SYSTEM.findall(" ".join([*request.args, request.logdir, *request.variables.values()]))
    return application(
        request.title,
        placement,
        max_attempts=2,
        file_systems=sorted({*named, *placement.file_systems} - {hadoop_conf.default_fs().rstrip("/")}),
        services=services,
        master=skein.Master(
            resources=skein.Resources(MASTER_MIB + TENSORBOARD_MIB * request.tensorboard, 1),
            script=f"{master_prelude(environment, code, variables)}exec {python} -m yarn_bootstrap {master}\n",
            files=files,
            env=LINKS_ENV,
        ),
    )


def application(name: str, placement: Placement, **parts: Any) -> skein.ApplicationSpec:
    """Only its owner may see or end it, unless others are named. One who acts for the owner may too."""
    proxied = hadoop_user.proxy_user()
    acting = [re.split("[/@]", hadoop_user.principal())[0]] if proxied else []
    viewers, modifiers = ([*filter(None, acting), *each] for each in (placement.viewers, placement.modifiers))
    users, groups = (
        [
            [each.removeprefix("@") for each in named if each.startswith("@") == is_group]
            for named in (viewers, modifiers)
        ]
        for is_group in (False, True)
    )
    acls = skein.ACLs(True, users[0], groups[0], users[1], groups[1], ui_users=users[0])
    tags, label = {"yarn-bootstrap", *placement.tags}, placement.node_label
    return skein.ApplicationSpec(
        name=name, queue=placement.queue, user=proxied, node_label=label, tags=tags, acls=acls, **parts
    )


def archives(environment: Environment, code: str | None) -> dict[str, skein.File]:
    """Private, so that each node keeps them for this user's next application."""
    named = {"environment": environment.archive, "code": code}
    return {name: skein.File(uri, "archive", "private") for name, uri in named.items() if uri}


def master_prelude(environment: Environment, code: str | None, variables: Mapping[str, str]) -> str:
    python = shlex.quote(environment.python)
    checks = f"[ -x {python} ] || exit {NO_PYTHON}\n{python} -c 'import yarn_bootstrap' || exit {NO_PACKAGE}\n"
    return _exports(code, variables) + checks


def explain_exit(diagnostics: str, host: str, python: str) -> str | None:
    if f"exit code {NO_PYTHON}," in diagnostics:
        return f"{host} has no {python}. Check --env."
    if f"exit code {NO_PACKAGE}," in diagnostics:
        return f"{python} on {host} cannot import yarn_bootstrap. Install it there, or leave out --env."
    return None


def _exports(code: str | None, variables: Mapping[str, str]) -> str:
    """Not the spec's `env`: YARN would let a shell expand those values, and copy them into the container's logs."""
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
    rest = ":$PYTHONPATH" if variables.get("PYTHONPATH") else ""
    return "".join(lines) + (f'export PYTHONPATH="$PWD/code/lib{rest}"\n' if code else "")


def _supervisor_flags(request: Request) -> list[str]:
    defaults = dataclasses.asdict(Limits()) | {"min_workers": None, "logdir": ""}
    values = dataclasses.asdict(request.limits) | {"min_workers": request.min_workers, "logdir": request.logdir}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value != defaults[name]]
    return flags + [f"--{name}" for name in ("plain", "chief", "tensorboard") if getattr(request, name)]

"""Builds the Skein spec that `submit` sends. yarn-app/ymnist.yaml is the same, written by hand."""

import json
import math
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import skein

from yarn_bootstrap.client.yarn import master_exit
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.packaging import provenance, site_files
from yarn_bootstrap.packaging.environment import Environment
from yarn_bootstrap.protocol.config import Placement, RunConfig
from yarn_bootstrap.protocol.messages import ROLES, WORKER
from yarn_bootstrap.protocol.skein_app import LINKS_ENV
from yarn_bootstrap.storage import hadoop_conf, hadoop_user

MASTER_MIB = 1024  # for Skein's JVM and the supervisor
MASTER_VIRTUAL_MIB = 4300  # what those two map
TENSORBOARD_MIB = 512
GROWTH = 4  # the default cap on a task's memory, as a multiple of what was asked for
_FILE_SYSTEM = re.compile(r"\b(?:hdfs|viewfs)://[\w.:\[\]-]+(?![\w@{$])")


def memory_sizes(role: str, placement: Placement) -> list[int]:
    """What a task starts with, and then twice as much each time YARN kills it, up to the cap."""
    largest = hadoop_conf.load(("yarn-site.xml",)).get("yarn.scheduler.maximum-allocation-mb")
    most = int(placement.max_memory or 0)
    sizes = [getattr(placement, f"{role}_memory")]
    if largest and sizes[0] > int(largest):
        raise UsageError(f"--{role}-memory is {sizes[0]} MiB, but the largest container here has {largest} MiB")
    cap = min(most or GROWTH * sizes[0], int(largest or most or 8192))  # YARN's default
    while sizes[-1] < cap:
        sizes.append(min(2 * sizes[-1], cap))
    return sizes


def master_memory(config: RunConfig) -> int:
    """Unlike a task, the master cannot return with more. YARN checks virtual memory unless it is told not to."""
    settings = hadoop_conf.load(("yarn-site.xml",))
    largest = int(settings.get("yarn.scheduler.maximum-allocation-mb", 0)) or math.inf
    if config.master_memory and int(config.master_memory) > largest:
        raise UsageError(f"--master-memory is {config.master_memory} MiB, but the largest container has {largest} MiB")
    mib = MASTER_MIB
    if settings.get("yarn.nodemanager.vmem-check-enabled", "true").lower() == "true":
        mib = max(mib, math.ceil(MASTER_VIRTUAL_MIB / float(settings.get("yarn.nodemanager.vmem-pmem-ratio", 2.1))))
    return int(config.master_memory or min(mib + TENSORBOARD_MIB * config.tensorboard, largest))


def build(
    config: RunConfig,
    environment: Environment,
    code: str | None,
    site: str,
    extra: Mapping[str, skein.File],
    known: Mapping[str, Any],
) -> skein.ApplicationSpec:
    """`extra` has the user's own files, and `known` is for the run's provenance."""
    files, python = archives(environment, code, site) | dict(extra), shlex.quote(environment.python)
    job = f"code/job/{Path(config.entry_point).name}" if config.is_file else config.entry_point
    master = shlex.join(config.to_master(job))
    variables = config.task_variables | {provenance.VARIABLE: json.dumps(known)}
    services = {
        role + (f".{mib}MiB" if step else ""): skein.Service(
            resources=skein.Resources(mib, getattr(config, f"{role}_cores"), gpus=config.gpus * (role == WORKER)),
            script=f"{_exports(code, config.task_variables)}exec {python} -m yarn_bootstrap container\n",
            instances=0 if step else config.counts[role],
            files=files,
            allow_failures=True,
            node_label=(role == WORKER and config.worker_node_label) or config.node_label,
        )
        for role in ROLES
        if config.counts[role]
        for step, mib in enumerate(memory_sizes(role, config))
    }
    named = _FILE_SYSTEM.findall(" ".join([*config.job_args, config.logdir or "", *config.variables.values()]))
    return application(
        config.title,
        config,
        max_attempts=2,
        file_systems=sorted({*named, *config.file_system} - {hadoop_conf.default_fs().rstrip("/")}),
        services=services,
        master=skein.Master(
            resources=skein.Resources(master_memory(config), 1),
            script=f"{master_prelude(environment, code, variables)}exec {python} -m yarn_bootstrap {master}\n",
            files=files,
            env=LINKS_ENV,
        ),
    )


def application(name: str, placement: Placement, **parts: Any) -> skein.ApplicationSpec:
    """Only its owner may see or end it, unless others are named. One who acts for the owner may too."""
    proxied = hadoop_user.proxy_user()
    acting = [hadoop_user.short_name(hadoop_user.principal(), hadoop_conf.load())] if proxied else []
    viewers, modifiers = ([*filter(None, acting), *each] for each in (placement.allow_view, placement.allow_modify))
    users, groups = (
        [
            [each.removeprefix("@") for each in named if each.startswith("@") == is_group]
            for named in (viewers, modifiers)
        ]
        for is_group in (False, True)
    )
    acls = skein.ACLs(True, users[0], groups[0], users[1], groups[1], ui_users=users[0])
    tags, label = {"yarn-bootstrap", *placement.tag}, placement.node_label
    return skein.ApplicationSpec(
        name=name, queue=placement.queue, user=proxied, node_label=label, tags=tags, acls=acls, **parts
    )


def archives(environment: Environment, code: str | None, site: str) -> dict[str, skein.File]:
    """Private, so that each node keeps them for this user's next application."""
    named = {"environment": environment.archive, "code": code, site_files.NAME: site}
    return {name: skein.File(uri, "archive", "private") for name, uri in named.items() if uri}


def master_prelude(environment: Environment, code: str | None, variables: Mapping[str, str]) -> str:
    return _exports(code, variables) + master_exit.checks(environment.python)


def _exports(code: str | None, variables: Mapping[str, str]) -> str:
    """Not the spec's `env`: YARN would let a shell expand those values, and copy them into the container's logs."""
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
    rest = ":$PYTHONPATH" if variables.get("PYTHONPATH") else ""
    return site_files.SCRIPT + "".join(lines) + (f'export PYTHONPATH="$PWD/code/lib{rest}"\n' if code else "")

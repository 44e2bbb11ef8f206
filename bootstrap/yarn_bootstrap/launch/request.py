"""What a user asks for: a job, its arguments, its size and its limits."""

import importlib.machinery
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yarn_jobs
from yarn_bootstrap.cluster import addresses, gpus
from yarn_bootstrap.cluster.messages import EVALUATOR, PS, WORKER, Briefing, Limits
from yarn_bootstrap.cluster.policy import Policy
from yarn_bootstrap.errors import JobError, UsageError
from yarn_bootstrap.storage.hadoop_user import CLIENT

MAX_TASKS = 2000  # their reports are read in one reply, which Skein limits to 4 MiB
MAX_ARGUMENT_BYTES = 64 << 10
RUNS_FOLDER = "yarn-bootstrap-runs"


@dataclass(frozen=True)
class Request:
    job: str  # a module's name, or a file that ends in .py
    args: list[str] = field(default_factory=list)
    name: str = ""
    workers: int = 2
    ps: int = 1
    min_workers: int | None = None
    limits: Limits = field(default_factory=Limits)
    evaluator: bool = False
    plain: bool = False
    chief: bool = False  # one of the `workers` is the chief of a plain job
    gpus: int = 0  # for each worker
    tensorboard: bool = False
    logdir: str = ""  # what TensorBoard shows, if not the checkpoint directory
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    allow_hosts: str = ""

    def __post_init__(self) -> None:
        if self.workers < 1 or self.ps < 0 or self.workers + self.ps > MAX_TASKS:
            raise UsageError(
                f"a run has at least 1 worker and at most {MAX_TASKS:,} tasks, not {self.workers} and {self.ps} ps"
            )
        if self.min_workers is not None and not 1 <= self.min_workers <= self.workers:
            raise UsageError(f"--min-workers is from 1 to --workers ({self.workers}), not {self.min_workers}")
        if sum(len(arg.encode(errors="replace")) + 1 for arg in self.args) > MAX_ARGUMENT_BYTES:
            raise UsageError(f"the job's arguments are over {MAX_ARGUMENT_BYTES >> 10} KiB. Put them in a file.")
        if self.chief and not self.plain:
            raise UsageError("--chief is for --plain. In any other job, worker 0 is the chief.")
        if self.plain and (self.evaluator or self.min_workers):
            raise UsageError("a --plain job has a fixed set of tasks, and takes neither --evaluator nor --min-workers")
        if len(self.name) > 200 or not self.name.isprintable():
            raise UsageError("--name is at most 200 printable characters")
        if self.logdir and not self.tensorboard:
            raise UsageError("--logdir needs --tensorboard")
        for name, value in self.variables.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in value:
                raise UsageError("--set-env takes NAME=VALUE or NAME, with only letters, digits and _ in a name")
        if sum(len(value.encode(errors="replace")) for value in self.variables.values()) > MAX_ARGUMENT_BYTES:
            raise UsageError(f"the values of --set-env are over {MAX_ARGUMENT_BYTES >> 10} KiB. Put them in a file.")
        addresses.allowed(self.allow_hosts)

    @property
    def task_variables(self) -> dict[str, str]:
        """The user's, and those by which our own settings reach a task."""
        ours = {gpus.VARIABLE: self.gpus, addresses.VARIABLE: self.allow_hosts, CLIENT: os.environ.get(CLIENT)}
        return {name: str(value) for name, value in ours.items() if value} | dict(self.variables)

    @property
    def counts(self) -> dict[str, int]:
        return {PS: self.ps, WORKER: self.workers, EVALUATOR: int(self.evaluator)}

    @property
    def title(self) -> str:
        return self.name or self.job.removesuffix(".py").rpartition("/" if self.job.endswith(".py") else ".")[2]

    def briefing(self, run_id: str, ckp_dir: str, on_cluster: bool, desk: str) -> Briefing:
        peers_timeout = 2 * (self.limits.allocation_timeout + self.limits.startup_timeout)
        return Briefing(
            run_id,
            self.job,
            self.args,
            ckp_dir,
            on_cluster,
            desk,
            self.limits.heartbeat_timeout,
            peers_timeout,
            self.evaluator,
            self.plain,
            self.chief,
        )

    def policy(self, **how: Any) -> Policy:
        return Policy(self.counts, self.limits, self.min_workers, plain=self.plain, chief=self.chief, **how)


def shipped_jobs() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(yarn_jobs.__path__)]


def resolve_job(job: str) -> str:
    """A shipped job's short name becomes its module's. Files and other modules stay as they are."""
    if job in shipped_jobs():
        return f"{yarn_jobs.__name__}.{job}"
    if not job.endswith(".py") and not re.fullmatch(r"\w+(\.\w+)*", job):
        raise UsageError(f"JOB is a .py file, a module or one of {', '.join(shipped_jobs())}, not {job!r}")
    return job


def find_job(job: str, paths: Sequence[str] = ()) -> Path | None:
    return Path(job) if job.endswith(".py") else _find_module(job, [*paths, *sys.path])


def check_job(job: str, paths: Sequence[str] = (), may_be_absent: bool = False) -> None:
    """Refuse a job that is missing or does not compile. Modules are sought in `paths` too, and none is imported."""
    file = find_job(job, paths)
    if file is None:
        if may_be_absent:
            return
        raise UsageError(
            f"there is no job or module named {job}.\n"
            f"  The shipped jobs are: {', '.join(shipped_jobs())}. A package that is not installed needs --code."
        )
    if not file.is_file():
        raise UsageError(f"there is no job file {job}")
    try:
        compile(file.read_bytes(), str(file), "exec", dont_inherit=True)
    except SyntaxError as error:
        line = f"\n    {error.text.strip()}" if error.text else ""
        raise JobError(f"{file} does not compile: line {error.lineno}: {error.msg}{line}") from None
    except ValueError as error:
        raise JobError(f"{file} does not compile: {error}") from None


def _find_module(module: str, paths: list[str]) -> Path | None:
    for depth, part in enumerate([*module.split("."), "__main__"]):
        spec = importlib.machinery.PathFinder.find_spec(part, paths)
        if spec is None and depth == 0:
            spec = importlib.util.find_spec(part)  # an editable install may have a finder of its own
        if spec is None:
            break
        if spec.submodule_search_locations is None:
            if depth >= module.count("."):
                return Path(spec.origin or "")
            break
        paths = [folder for path in paths if Path(folder := f"{path}/{part}").is_dir()] or list(
            spec.submodule_search_locations
        )
    return None

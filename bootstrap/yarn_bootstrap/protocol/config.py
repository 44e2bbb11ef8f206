"""What a user asks for: a job, its arguments, its size and its limits."""

import math
import os
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import yarn_jobs
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.protocol import addresses
from yarn_bootstrap.protocol.messages import EVALUATOR, PS, WORKER, RunInfo
from yarn_bootstrap.storage.hadoop_user import CLIENT
from yarn_bootstrap.task import gpus

MAX_TASKS = 2000  # their reports are read in one reply, which Skein limits to 4 MiB
MAX_ARGUMENT_BYTES = 64 << 10
RUNS_FOLDER = "yarn-bootstrap-runs"


@dataclass(frozen=True)
class Limits:
    """Deadlines in seconds, and the retry budget. Each is a flag of `run` and `submit`."""

    max_restarts: int = field(default=20, metadata={"help": "restarts of killed or frozen tasks that a run may spend"})
    allocation_timeout: float = field(default=900, metadata={"help": "seconds to wait for needed containers"})
    startup_timeout: float = field(
        default=1800, metadata={"help": "seconds for a task to get its address, and again for the first step"}
    )
    heartbeat_timeout: float = field(default=20, metadata={"help": "seconds of silence before a task is replaced"})
    stall_timeout: float = field(default=600, metadata={"help": "seconds that the step may stand still"})
    stop_timeout: float = field(default=300, metadata={"help": "seconds to save a checkpoint when told to stop"})
    timeout: float = field(default=math.inf, metadata={"help": "seconds after which the run stops, with a checkpoint"})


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

    def run_info(self, run_id: str, ckp_dir: str, on_cluster: bool, coordinator: str) -> RunInfo:
        peers_timeout = 2 * (self.limits.allocation_timeout + self.limits.startup_timeout)
        return RunInfo(
            run_id,
            self.job,
            self.args,
            ckp_dir,
            on_cluster,
            coordinator,
            self.limits.heartbeat_timeout,
            peers_timeout,
            self.evaluator,
            self.plain,
            self.chief,
        )


def shipped_jobs() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(yarn_jobs.__path__)]


def resolve_job(job: str) -> str:
    """A shipped job's short name becomes its module's. Files and other modules stay as they are."""
    if job in shipped_jobs():
        return f"{yarn_jobs.__name__}.{job}"
    if not job.endswith(".py") and not re.fullmatch(r"\w+(\.\w+)*", job):
        raise UsageError(f"JOB is a .py file, a module or one of {', '.join(shipped_jobs())}, not {job!r}")
    return job

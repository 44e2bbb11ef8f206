"""Arguments that several commands share."""

import argparse
import dataclasses
import math
import os
import sys
from typing import Any

from yarn_bootstrap import storage
from yarn_bootstrap.cli.output import emit
from yarn_bootstrap.errors import INTERRUPTED_EXIT_CODE, UsageError
from yarn_bootstrap.protocol.config import Limits, Request, resolve_job, shipped_jobs
from yarn_bootstrap.protocol.status import Status
from yarn_bootstrap.ui import terminal


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds above 0")
    return float(text)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def add_job(parser: argparse.ArgumentParser) -> None:
    """The job, and all that its supervisor needs to be told."""
    parser.epilog = "What follows `--` goes to the job."
    text = f"a .py file, a module, or one of: {', '.join(shipped_jobs())}"
    parser.add_argument("job", metavar="JOB", nargs="?", help=text)
    parser.add_argument("--min-workers", type=count, metavar="N", help="start with this many, and grow (default: all)")
    parser.add_argument("--plain", action="store_true", help="JOB is a script that starts its own server")
    parser.add_argument("--chief", action="store_true", help="with --plain: one more task, TF_CONFIG's `chief`")
    parser.add_argument("--tensorboard", action="store_true", help="serve TensorBoard while the run lives")
    parser.add_argument("--logdir", metavar="DIR", help="for --tensorboard (default: the checkpoint directory)")
    add_limits(parser)


def add_limits(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("limits")
    for field in dataclasses.fields(Limits):
        shown = "never" if field.default == math.inf else field.default
        flag, text = "--" + field.name.replace("_", "-"), f"{field.metadata['help']} (default: {shown})"
        group.add_argument(
            flag, type=count if field.type is int else seconds, default=field.default, metavar="N", help=text
        )


def limits(args: argparse.Namespace) -> Limits:
    return Limits(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Limits)})


def supervisor_settings(args: argparse.Namespace, on_cluster: bool = True) -> dict[str, Any]:
    logdir = "" if args.logdir is None else storage.qualify(args.logdir, on_cluster)
    switches = {name: getattr(args, name) for name in ("min_workers", "plain", "chief", "tensorboard")}
    return switches | {"limits": limits(args), "logdir": logdir}


def add_request(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    parser.add_argument("--workers", type=count, default=2, metavar="N", help="default: 2")
    parser.add_argument("--ps", type=count, default=1, metavar="N", help="parameter servers (default: 1)")
    parser.add_argument("--evaluator", action="store_true", help="one more task, which measures each checkpoint")
    parser.add_argument("--name", default="", help="by which other commands find the run (default: the job's)")
    parser.add_argument("--code", action="append", default=[], metavar="DIR|WHEEL", help="more packages; repeatable")
    parser.add_argument(
        "--config", metavar="FILE", help="settings in TOML, named as these flags, with `job` and `args`"
    )
    add_task_settings(parser)


def add_task_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=count, default=0, metavar="N", help="for each worker (default: 0)")
    text = "a variable for the tasks; with no value, that of this shell; repeatable"
    parser.add_argument("--set-env", action="append", default=[], metavar="NAME[=VALUE]", help=text)
    text = "networks that may reach the tasks' ports beside the run's own hosts, or `any`"
    parser.add_argument("--allow-hosts", default="", metavar="NETWORKS", help=text)


def task_settings(args: argparse.Namespace) -> dict[str, Any]:
    variables = {}
    for name, equals, value in (text.partition("=") for text in args.set_env):
        if not equals and name not in os.environ:
            raise UsageError(f"--set-env {name}: there is no such variable here")
        variables[name] = value if equals else os.environ[name]
    return {"gpus": args.gpus, "variables": variables, "allow_hosts": args.allow_hosts}


def request(args: argparse.Namespace, on_cluster: bool = False) -> Request:
    job, workers = resolve_job(args.job), args.workers + args.chief
    settings = supervisor_settings(args, on_cluster) | task_settings(args)
    return Request(job, args.job_args, args.name, workers, args.ps, evaluator=args.evaluator, **settings)


def add_run(parser: argparse.ArgumentParser, **how: Any) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's id, name or checkpoint directory", **how)


def conclude(args: argparse.Namespace, status: Status, interrupted: bool) -> int:
    """Print the result of a run that was followed, with its first cause last, and return the exit code."""
    emit(args, status, terminal.summary(status))
    if status["error"]:
        print(f"error: {status['error']}", file=sys.stderr)
    return INTERRUPTED_EXIT_CODE if interrupted and status["state"] == "stopped" else status["exit_code"] or 0

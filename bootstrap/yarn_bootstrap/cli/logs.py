"""Print what a run's tasks have printed, replaced ones included, while it lives or after."""

import argparse
import os
import sys
from collections.abc import Iterator
from typing import Any

from yarn_bootstrap.cli import options
from yarn_bootstrap.cli.output import emit
from yarn_bootstrap.client import logs
from yarn_bootstrap.client import run as runs
from yarn_bootstrap.protocol.messages import ROLES
from yarn_bootstrap.rundir.logs import MASTER, Line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("--follow", "-f", action="store_true", help="go on until the run is over")
    parser.add_argument("--role", choices=[*ROLES, MASTER], help="the master's lines are notes, restarts and the end")
    parser.add_argument("--index", type=options.count, metavar="N", help="of the task within its role")


def perform(args: argparse.Namespace) -> dict[str, Any]:
    keys = ("time", "role", "index", "container", "text")
    return {"lines": [dict(zip(keys, line, strict=True)) for line in _chosen(args)]}


def _chosen(args: argparse.Namespace) -> Iterator[Line]:
    with runs.find(args.run) as found:
        for line in logs.lines(found, args.follow):
            if args.role in (None, line.role) and args.index in (None, line.task if line.role != MASTER else None):
                yield line


def run(args: argparse.Namespace) -> int:
    if args.json:
        emit(args, perform(args), "")
        return 0
    containers: dict[str, str] = {}
    try:
        for line in _chosen(args):
            task = MASTER if line.role == MASTER else f"{line.role} {line.task}"
            if containers.setdefault(task, line.container) != line.container:
                containers[task] = line.container
                print(f"[{task}] --- from {line.container} ---")
            print(f"[{task}] {line.text}", flush=args.follow)
        sys.stdout.flush()
    except BrokenPipeError:  # `head` has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0

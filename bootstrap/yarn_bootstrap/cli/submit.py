"""Train on YARN, and follow the run to its end."""

import argparse
import re
from collections.abc import Sequence

from yarn_bootstrap.cli import options
from yarn_bootstrap.cli.output import emit
from yarn_bootstrap.cluster.messages import ROLES
from yarn_bootstrap.cluster.status import Status
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.launch.request import Request

LEAST_MIB = 256


def _mebibytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(?:([MGT])(?:I?B)?)?", text.strip().upper())
    mib = match and round(float(match[1]) * 1024 ** "MGT".index(match[2] or "M"))
    if not mib or mib < LEAST_MIB:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 4GiB or 1536MiB, of {LEAST_MIB} MiB or more")
    return mib


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_request(parser)
    add_placement(parser)


def add_placement(parser: argparse.ArgumentParser, roles: Sequence[str] = ROLES) -> None:
    group = parser.add_argument_group("on YARN")
    group.add_argument("--env", help="an archive, or the path of a Python on the nodes (default: this environment)")
    group.add_argument("--queue", default="default")
    for role in roles:
        group.add_argument(f"--{role}-memory", type=_mebibytes, default=2048, metavar="SIZE", help="default: 2GiB")
        group.add_argument(f"--{role}-cores", type=options.count, default=1, metavar="N", help="default: 1")
    text = "the most that a task returns with after YARN killed it for memory (default: 4 times its own)"
    group.add_argument("--max-memory", type=_mebibytes, metavar="SIZE", help=text)
    group.add_argument("--dry-run", action="store_true", help="print the Skein spec, and send nothing")
    group.add_argument("--detach", action="store_true", help="return once the run has started")


def run(args: argparse.Namespace) -> int:
    status, interrupted = send(args, options.request(args), args.code)
    return options.conclude(args, status, interrupted) if status else 0


def send(args: argparse.Namespace, request: Request, code: Sequence[str]) -> tuple[Status | None, bool]:
    """The run's last status, or None after a dry run, and whether following it was interrupted."""
    from yarn_bootstrap.launch import spec, yarn
    from yarn_bootstrap.launch.driver import Driver
    from yarn_bootstrap.launch.interrupts import Interrupts

    roles = [role for role, count in request.counts.items() if count]
    memory, cores = ({role: getattr(args, f"{role}_{what}") for role in roles} for what in ("memory", "cores"))
    if min(cores.values()) < 1:
        raise UsageError("a task needs at least 1 core")
    placement = spec.Placement(memory, cores, args.max_memory, args.queue)
    yarn.check(request, code, args.env)
    if args.dry_run:
        application, _ = yarn.prepare(request, placement, code, args.env, dry_run=True)
        emit(args, application.to_dict(), application.to_yaml())
        return None, False
    with Driver() as driver:
        application, python = yarn.prepare(request, placement, code, args.env, dry_run=False)
        yarn.check_nodes(driver, application)
        with Interrupts() as interrupts:  # from here on there is an application, which must not be left behind
            started = yarn.send(driver, application, python)
            status = yarn.follow(started, interrupts, request.limits.allocation_timeout, args.detach)
    return status, interrupts.count > 0

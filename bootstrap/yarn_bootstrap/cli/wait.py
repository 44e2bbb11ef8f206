"""Follow a run to its end, and exit as `submit` would. Ctrl-C ends only the waiting."""

import argparse
import math

from yarn_bootstrap.cli import options
from yarn_bootstrap.client import follow
from yarn_bootstrap.client import run as runs
from yarn_bootstrap.client.interrupts import Interrupts
from yarn_bootstrap.protocol.config import Limits
from yarn_bootstrap.protocol.status import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    text = "after so many seconds, stop the run with a checkpoint (default: never)"
    parser.add_argument("--timeout", type=options.seconds, default=math.inf, metavar="N", help=text)
    text = f"seconds for YARN to start its master, before it is withdrawn (default: {Limits.allocation_timeout})"
    parser.add_argument(
        "--allocation-timeout", type=options.seconds, default=Limits.allocation_timeout, metavar="N", help=text
    )


def perform(args: argparse.Namespace) -> Status:
    with runs.find(args.run) as found:
        return follow.follow(found, Interrupts(), args.allocation_timeout, timeout=args.timeout)


def run(args: argparse.Namespace) -> int:
    return options.conclude(args, perform(args), interrupted=False)

"""Train on this machine, with a process for each ps and worker. Needs no Hadoop and no Java."""

import argparse
from collections.abc import Sequence

from yarn_bootstrap.cli import options
from yarn_bootstrap.client.interrupts import Interrupts
from yarn_bootstrap.protocol.config import Request
from yarn_bootstrap.protocol.status import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_request(parser)


def run(args: argparse.Namespace) -> int:
    from yarn_bootstrap.client import local

    if {"--help", "-h"}.intersection(args.job_args):
        local.show_help(options.request(args))
    return options.conclude(args, *train(options.request(args), args.code))


def perform(args: argparse.Namespace) -> Status:
    return train(options.request(args), args.code)[0]


def train(request: Request, code: Sequence[str]) -> tuple[Status, bool]:
    """The run's last status, and whether it was interrupted."""
    from yarn_bootstrap.client import local

    with Interrupts() as interrupts:
        return local.run(request, code, interrupts), interrupts.count > 0

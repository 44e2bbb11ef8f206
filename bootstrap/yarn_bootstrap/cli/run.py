"""Train on this machine, with a process for each ps and worker. Needs no Hadoop and no Java."""

import argparse

from yarn_bootstrap.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_request(parser)


def run(args: argparse.Namespace) -> int:
    from yarn_bootstrap.launch import local
    from yarn_bootstrap.launch.interrupts import Interrupts

    request = options.request(args)
    if {"--help", "-h"}.intersection(request.args):
        local.show_help(request)
    with Interrupts() as interrupts:
        status = local.run(request, args.code, interrupts)
    return options.conclude(args, status, interrupts.count > 0)

"""Add or remove workers while a run trains. Returns when the run has taken the request; YARN may grant it later."""

import argparse

from yarn_bootstrap import api
from yarn_bootstrap.cli import flags
from yarn_bootstrap.cli.output import emit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_run(parser)
    parser.add_argument("--workers", required=True, metavar="N", help="how many the run is to have")


def run(args: argparse.Namespace) -> int:
    status = api.scale(args.run, args.workers)
    emit(args, status, f"{status['name']} ({status['id']}) goes on with {args.workers} workers")
    return 0

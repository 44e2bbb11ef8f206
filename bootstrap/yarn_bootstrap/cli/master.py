"""Supervise a run on YARN. This is the master's script in a Skein spec whose services are `ps` and `worker`."""

import argparse

from yarn_bootstrap.cli import options
from yarn_bootstrap.protocol.config import resolve_job
from yarn_bootstrap.supervisor import main as supervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_job(parser)


def run(args: argparse.Namespace) -> int:
    return supervisor.supervise(resolve_job(args.job), args.job_args, **options.supervisor_settings(args))

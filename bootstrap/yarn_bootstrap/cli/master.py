"""Supervise a run on YARN. This is the master's script in a Skein spec whose services are `ps` and `worker`."""

import argparse

from yarn_bootstrap.cli import options
from yarn_bootstrap.launch import master
from yarn_bootstrap.launch.request import resolve_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_job(parser)


def run(args: argparse.Namespace) -> int:
    return master.supervise(resolve_job(args.job), args.job_args, **options.supervisor_settings(args))

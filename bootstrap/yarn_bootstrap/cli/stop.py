"""Stop a run, and wait for that. A job that trains under `self.session` saves a checkpoint first."""

import argparse

from yarn_bootstrap.cli import options
from yarn_bootstrap.cli.output import emit
from yarn_bootstrap.client import run as runs
from yarn_bootstrap.protocol.status import Status
from yarn_bootstrap.rundir.record import LIVE_STATES
from yarn_bootstrap.ui import terminal
from yarn_bootstrap.waiting import wait_for

WAIT_SECONDS = 900


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)


def perform(args: argparse.Namespace) -> Status:
    with runs.find(args.run) as found:

        def stopped() -> Status | None:
            status = found.status()
            if status["state"] not in LIVE_STATES:
                return status
            found.ask_to_stop()
            return None

        return wait_for(f"{found.entry.id} to stop", stopped, WAIT_SECONDS, every=0.3)


def run(args: argparse.Namespace) -> int:
    status = perform(args)
    emit(args, status, terminal.details(status))
    return 0

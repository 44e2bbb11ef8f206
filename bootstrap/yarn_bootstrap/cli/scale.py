"""Add or remove workers while a run trains. Returns when the run has taken the request; YARN may grant it later."""

import argparse

from yarn_bootstrap.cli import options
from yarn_bootstrap.cli.output import emit
from yarn_bootstrap.client import run as runs
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.protocol.config import MAX_TASKS
from yarn_bootstrap.protocol.messages import SCALE_KEY, WORKER
from yarn_bootstrap.protocol.status import Status
from yarn_bootstrap.rundir.record import LIVE_STATES
from yarn_bootstrap.waiting import wait_for

WAIT_SECONDS = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("--workers", type=options.count, required=True, metavar="N")


def perform(args: argparse.Namespace) -> Status:
    if not 1 <= args.workers < MAX_TASKS:
        raise UsageError(f"--workers is from 1 to {MAX_TASKS - 1:,}. To end a run: yarn-bootstrap stop {args.run}")
    with runs.find(args.run) as found:

        def taken() -> Status | None:
            status = found.status()
            if status["state"] not in LIVE_STATES:
                raise UsageError(f"{status['id']} has {status['state']}, so it cannot be scaled")
            if status["wanted"] and not status["scalable"]:
                raise UsageError(f"{status['id']} cannot be scaled: that needs a ps, and our supervisor as its master")
            found.request(SCALE_KEY, args.workers)
            return status if status["wanted"].get(WORKER) == args.workers else None

        return wait_for(f"{found.entry.id} to take the request", taken, WAIT_SECONDS, every=0.2)


def run(args: argparse.Namespace) -> int:
    status = perform(args)
    emit(args, status, f"{status['name']} ({status['id']}) goes on with {args.workers} workers")
    return 0

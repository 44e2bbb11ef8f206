"""Show one run, while it lives or after. With no RUN, list those that were started from this account."""

import argparse
import time
from typing import Any

from yarn_bootstrap.cli import options
from yarn_bootstrap.cli.output import emit
from yarn_bootstrap.client import registry
from yarn_bootstrap.client import run as runs
from yarn_bootstrap.protocol.status import Status
from yarn_bootstrap.ui import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser, nargs="?")


def perform(args: argparse.Namespace) -> Status:
    with runs.find(args.run) as found:
        return found.status()


def run(args: argparse.Namespace) -> int:
    if args.run is not None:
        status = perform(args)
        emit(args, status, terminal.details(status))
        return 0
    rows: list[dict[str, Any]] = [
        {"id": entry.id, "name": entry.name, "state": runs.Run(entry).quick_state(), "started": entry.started}
        for entry in registry.entries()
    ]
    lines = [
        f"{time.strftime('%F %T', time.localtime(r['started']))}  {r['id']:32}{r['state']:11}{r['name']}" for r in rows
    ]
    emit(args, {"runs": rows}, "\n".join(lines) or "no runs yet")
    return 0

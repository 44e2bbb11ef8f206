"""Show one run, while it lives or after. With no RUN, list those that were started from this account."""

import argparse
import time
from typing import Any

from yarn_bootstrap import api
from yarn_bootstrap.cli import flags
from yarn_bootstrap.cli.output import emit
from yarn_bootstrap.client import lookup, registry
from yarn_bootstrap.ui import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_run(parser, nargs="?")


def run(args: argparse.Namespace) -> int:
    if args.run is not None:
        emit(args, status := api.status(args.run), terminal.details(status))
        return 0
    rows: list[dict[str, Any]] = [
        {
            "id": entry.id,
            "name": entry.name,
            "state": lookup.connect(entry).quick_state(),
            "started": entry.started,
        }
        for entry in registry.entries()
    ]
    lines = [
        f"{time.strftime('%F %T', time.localtime(r['started']))}  {r['id']:32}{r['state']:11}{r['name']}" for r in rows
    ]
    emit(args, {"runs": rows}, "\n".join(lines) or "no runs yet")
    return 0

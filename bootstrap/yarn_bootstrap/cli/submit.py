"""Train on YARN, and follow the run to its end."""

import argparse

from yarn_bootstrap.cli.output import conclude, emit
from yarn_bootstrap.client import start
from yarn_bootstrap.protocol.commands import Launch
from yarn_bootstrap.ui import terminal

SETTINGS = Launch


def run(args: argparse.Namespace) -> int:
    if args.settings.dry_run:
        spec = start.dry_run(args.settings)
        emit(args, spec.to_dict(), spec.to_yaml())
        return 0
    status, interrupted = start.in_foreground(args.settings, on_yarn=True)
    return conclude(args, status, terminal.summary(status), interrupted)

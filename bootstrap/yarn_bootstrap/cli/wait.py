"""Follow a run to its end, and exit as `submit` would. Ctrl-C ends only the waiting."""

import argparse

from yarn_bootstrap.cli import flags
from yarn_bootstrap.cli.output import conclude
from yarn_bootstrap.client import start
from yarn_bootstrap.protocol.commands import Waiting
from yarn_bootstrap.ui import terminal

SETTINGS = Waiting
add_arguments = flags.add_run


def run(args: argparse.Namespace) -> int:
    status = start.wait(args.run, args.settings)
    return conclude(args, status, terminal.summary(status))

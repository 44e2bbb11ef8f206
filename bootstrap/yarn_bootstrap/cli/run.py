"""Train on this machine, with a process for each ps and worker. Needs no Hadoop and no Java."""

import argparse

from yarn_bootstrap.cli.output import conclude
from yarn_bootstrap.client import local, start
from yarn_bootstrap.protocol.commands import Launch
from yarn_bootstrap.ui import terminal

SETTINGS = Launch


def run(args: argparse.Namespace) -> int:
    if {"--help", "-h"}.intersection(args.args):
        local.show_help(args.settings)
    status, interrupted = start.in_foreground(args.settings, on_yarn=False)
    return conclude(args, status, terminal.summary(status), interrupted)

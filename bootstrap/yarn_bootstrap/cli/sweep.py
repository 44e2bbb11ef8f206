"""Tune a job: run it as trials with different values of some flags, here or on YARN, and name the best."""

import argparse
import sys

from yarn_bootstrap.cli.output import emit
from yarn_bootstrap.client.sweep.main import sweep
from yarn_bootstrap.protocol.commands import Sweeping
from yarn_bootstrap.ui import trials

SETTINGS = Sweeping


def run(args: argparse.Namespace) -> int:
    result = sweep(args.settings)
    emit(args, result, trials.summary(result))
    if result["error"]:
        print(f"error: {result['error']}", file=sys.stderr)
    return result["exit_code"]

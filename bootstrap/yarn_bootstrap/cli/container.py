"""Run the tasks that the master asks for. This is the script of the `ps` and `worker` services in a Skein spec."""

import argparse
import signal
from pathlib import Path

from yarn_bootstrap.agent import main as agent
from yarn_bootstrap.protocol.commands import Output

SETTINGS = Output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--local", nargs=2, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # YARN is taking the container, and leaves no time for more
    if args.local:
        folder, name = args.local
        return agent.on_this_machine(Path(folder), name, name.rpartition("_")[0])
    return agent.on_yarn()

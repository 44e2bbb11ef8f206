"""Parses the command line, and turns known errors into one message and an exit code.

A subcommand is a module with `add_arguments(parser)` and `run(args) -> int`. Only the chosen one is imported. Those
that `api` offers also have `perform(args)`, which returns the result in place of printing it.
"""

import argparse
import importlib
import json
import logging
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from yarn_bootstrap.cli import login, settings
from yarn_bootstrap.errors import INTERRUPTED_EXIT_CODE, BootstrapError, UsageError

COMMANDS = {
    "run": "train on this machine",
    "submit": "train on YARN",
    "status": "list your runs, or show one",
    "wait": "follow a run to its end",
    "logs": "print what a run's tasks have printed",
    "tensorboard": "serve a run's charts",
    "stop": "save a checkpoint and end a run",
    "scale": "change the number of workers in a live run",
    "predict": "score data with a SavedModel, here or on YARN",
    "doctor": "check this machine and the cluster",
    "pack": "build the environment archive",
    "data mnist": "write MNIST as TFRecords",
    "data clicks": "write synthetic click data as Parquet",
    "data check": "count records, list features and find damaged files",
    "data convert": "write any readable data as sharded TFRecords",
    "minicluster": "start or stop a small Hadoop cluster on this machine",
    "master": "in a Skein spec: the master's script",
    "container": "in a Skein spec: the script of each ps and worker",
}
TAKE_A_JOB = ("run", "submit", "master")
NEED_NO_LOGIN = ("pack", "minicluster", "master", "container")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        misplaced = message.startswith("unrecognized") and self.prog.split()[-1] in TAKE_A_JOB
        raise UsageError(f"{message}\n  {'The flags of the job go after `--`. ' * misplaced}See: {self.prog} --help")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    name = next((c for c in COMMANDS if c.split() == list(argv[: len(c.split())])), None)
    if name is None:
        listing = "\n".join(f"  {command:14}{summary}" for command, summary in COMMANDS.items())
        usage = f"usage: yarn-bootstrap COMMAND [--json] ...\n\n{listing}\n\nEach command takes --help."
        if argv and argv[-1] in ("-h", "--help"):
            print(usage)
            raise SystemExit(0)
        raise UsageError(f"no such command: {' '.join(argv[:2])}\n{usage}" if argv else f"name a command\n{usage}")
    parser, _ = parser_of(name)
    own, job_args = list(argv[len(name.split()) :]), []
    if name in TAKE_A_JOB and "--" in own:
        own, job_args = own[: own.index("--")], own[own.index("--") + 1 :]
    return parse_own(parser, own, job_args)


def parser_of(name: str) -> tuple[Parser, ModuleType]:
    module = importlib.import_module(f"yarn_bootstrap.cli.{name.replace(' ', '_')}")
    parser = Parser(prog=f"yarn-bootstrap {name}", description=module.__doc__, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.set_defaults(command=module.run)
    module.add_arguments(parser)
    if name not in NEED_NO_LOGIN:
        login.add_arguments(parser)
    return parser, module


def parse_own(parser: Parser, own: list[str], job_args: list[str]) -> argparse.Namespace:
    """What a settings file says comes first, so that flags win."""
    args = parser.parse_args(own, argparse.Namespace(job_args=job_args))
    if (path := getattr(args, "config", None)) is not None:
        given = settings.load(path)
        job, first_args = given.pop("job", None), given.pop("args", [])
        try:
            flags, job_args = settings.to_flags(parser, given), [*settings.to_job_args(first_args), *job_args]
            args = parser.parse_args([*flags, *own], argparse.Namespace(job_args=job_args))
        except UsageError as error:
            raise UsageError(f"--config {path}: {error}") from None
        args.job = args.job or (job and str(job))
    if getattr(args, "job", "") is None:
        parser.error("the following arguments are required: JOB")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up as Ctrl-C does
    try:
        args = parse(argv)
        with login.applied(args):
            return args.command(args)
    except KeyboardInterrupt:
        message, code = "interrupted", INTERRUPTED_EXIT_CODE
    except BootstrapError as error:
        message, code = str(error), error.exit_code
    except OSError as error:
        message, code = str(error), BootstrapError.exit_code
    print(f"error: {message}", file=sys.stderr)
    if "master" in argv[:1]:
        importlib.import_module("yarn_bootstrap.supervisor.yarn").fail_application(message)
    if "--json" in (argv[: argv.index("--")] if "--" in argv else argv):
        from yarn_bootstrap.protocol.status import blank

        failed = {"state": "failed", "error": message, "exit_code": code}
        print(json.dumps(blank(None, **failed) if set(argv[:1]) <= set(TAKE_A_JOB) else failed))
    return code

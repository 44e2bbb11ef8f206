"""Parses the command line, and turns known errors into one message and an exit code.

A subcommand is a module with `run(args) -> int`. It may have `add_arguments(parser)`, and a class `SETTINGS` whose
fields become flags, and then `args.settings`. Only the chosen module is imported.
"""

import argparse
import importlib
import json
import logging
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from yarn_bootstrap.cli import flags
from yarn_bootstrap.client import login
from yarn_bootstrap.errors import INTERRUPTED_EXIT_CODE, BootstrapError, UsageError
from yarn_bootstrap.protocol.commands import Access
from yarn_bootstrap.protocol.status import blank

COMMANDS = {
    "check": "try a job on a few batches",
    "run": "train on this machine",
    "submit": "train on YARN",
    "sweep": "tune a job's flags, here or on YARN",
    "status": "list your runs, or show one",
    "wait": "follow a run to its end",
    "compare": "show runs side by side",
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
GIVE_A_STATUS = ("check", "run", "submit", "master")
TAKE_A_JOB = (*GIVE_A_STATUS, "sweep")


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
    own, job_args = list(argv[len(name.split()) :]), []
    if name in TAKE_A_JOB and "--" in own:
        own, job_args = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = parser_of(name)
    args = parser.parse_args([_with_dashes(parser, arg) for arg in own], argparse.Namespace(args=job_args))
    args.settings = args.kind.from_mapping(flags.given(args, args.kind, name), name)
    return args


def parser_of(name: str) -> Parser:
    module = importlib.import_module(f"yarn_bootstrap.cli.{name.replace(' ', '.')}")
    parser = Parser(prog=f"yarn-bootstrap {name}", description=module.__doc__, allow_abbrev=False)
    parser.set_defaults(command=module.run, kind=(kind := getattr(module, "SETTINGS", Access)))
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    flags.add(parser, kind, name)
    return parser


def _with_dashes(parser: Parser, arg: str) -> str:
    flag, equals, value = arg.partition("=")
    return dashed + equals + value if (dashed := flag.replace("_", "-")) in parser._option_string_actions else arg


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up as Ctrl-C does
    try:
        args = parse(argv)
        with login.applied(args.settings):
            return args.command(args)
    except KeyboardInterrupt:
        message, code = "interrupted", INTERRUPTED_EXIT_CODE
    except BootstrapError as error:
        message, code = str(error), error.exit_code
    except ImportError as error:  # a wheel for another system, above all
        message, code = f"{sys.executable} cannot load {error.name or 'a library'}: {error}", UsageError.exit_code
    except OSError as error:
        message, code = str(error), BootstrapError.exit_code
    print(f"error: {message}", file=sys.stderr)
    if "master" in argv[:1]:
        from yarn_bootstrap.cli import master

        master.fail(message)
    if "--json" in (argv[: argv.index("--")] if "--" in argv else argv):
        failed = {"state": "failed", "error": message, "exit_code": code}
        print(json.dumps(blank(None, **failed) if set(argv[:1]) <= set(GIVE_A_STATUS) else failed))
    return code

"""The flags of a job: the six that every job has, and the training flags that a job may ask for."""

import difflib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from yarn_bootstrap.errors import UsageError

FLAGS = flags.FLAGS

_TRAINING_DEFAULTS: dict[str, Any] = {
    "train_steps": None,
    "epochs": None,
    "checkpoint_secs": None,
    "keep_checkpoints": 5,
    "seed": 0,
    "eval_data": None,
    "skip_bad_records": False,
    "reset_data_position": False,
    "update": "async",
    "replicas_to_aggregate": None,
    "local_steps": None,
    "export_dir": None,
    "early_stop": None,
    "best_metric": None,
}
# A job may well have a flag of its own by one of these names, with another meaning. Ours is then not set.
_OPTIONAL_DEFAULTS: dict[str, Any] = {
    "where": None,
    "columns": None,
    "require_success": False,
    "init_from": None,
    "init_optimizer": False,
    "init_partial": False,
    "require": None,
}
_DEFAULTS = _TRAINING_DEFAULTS | _OPTIONAL_DEFAULTS
_ours: dict[str, Any] = {}
_has_training_flags = False


def _define(define: Callable[..., Any], name: str, default: Any, text: str, **checks: Any) -> None:
    """A job's own flag of the same name stands, whether it is defined before ours or after."""
    if name not in FLAGS:
        define(name, default, text, allow_override=True, **checks)
        _ours[name] = FLAGS[name]


_define(flags.DEFINE_string, "ckp_dir", None, "Where checkpoints go. By default a new folder for each run.")
_define(flags.DEFINE_string, "data_dir", None, "The input: a file, a folder, a glob, or several with commas between.")
_define(flags.DEFINE_string, "job_name", None, "ps or worker, when tasks are started by hand.")
_define(flags.DEFINE_integer, "task_index", 0, "This task's index within its role.")
_define(flags.DEFINE_string, "ps_hosts", "", "HOST:PORT of each ps, with commas between.")
_define(flags.DEFINE_string, "worker_hosts", "", "HOST:PORT of each worker, with commas between.")


def _define_update(name: str, default: str, text: str, **checks: Any) -> None:
    flags.DEFINE_enum(name, default, ["async", "sync", "local"], text, **checks)


def training_flags(*, batch_size: int, learning_rate: float | None, train_steps: int | None = None) -> None:
    """Define the flags that the shipped jobs share, with these defaults. Sessions and inputs then follow them."""
    global _has_training_flags
    _has_training_flags = True
    defaults = _DEFAULTS | {"batch_size": batch_size, "learning_rate": learning_rate}
    defaults["train_steps"] = train_steps
    for define, name, text, checks in (
        (flags.DEFINE_integer, "batch_size", "Records in one worker's step.", {"lower_bound": 1}),
        (flags.DEFINE_float, "learning_rate", "The optimizer's rate.", {"lower_bound": 0}),
        (flags.DEFINE_integer, "train_steps", "The global step to reach.", {"lower_bound": 1}),
        (flags.DEFINE_integer, "epochs", "Train on each record this many times.", {"lower_bound": 1}),
        (
            flags.DEFINE_float,
            "checkpoint_secs",
            "Seconds between checkpoints. By default 10, or more if slow.",
            {"lower_bound": 0.1},
        ),
        (flags.DEFINE_integer, "keep_checkpoints", "How many checkpoints stay.", {"lower_bound": 1}),
        (
            flags.DEFINE_integer,
            "seed",
            "Seeds the shuffling, and whatever else the job seeds with it.",
            {"lower_bound": 0},
        ),
        (flags.DEFINE_string, "eval_data", "The test data, if --data_dir has no test part.", {}),
        (flags.DEFINE_bool, "skip_bad_records", "Count damaged records and go on, in place of failing.", {}),
        (flags.DEFINE_bool, "reset_data_position", "Resume the model, but start the data afresh.", {}),
        (_define_update, "update", "Apply gradients at once, as a mean of all workers', or on the worker.", {}),
        (flags.DEFINE_integer, "replicas_to_aggregate", "Gradients in a sync step; the rest drop.", {"lower_bound": 1}),
        (flags.DEFINE_integer, "local_steps", "Steps between two pushes of --update local.", {"lower_bound": 1}),
        (flags.DEFINE_string, "export_dir", "Where a new version of the SavedModel goes.", {}),
        (flags.DEFINE_integer, "early_stop", "Stop after so many evaluations with no new best.", {"lower_bound": 1}),
        (flags.DEFINE_string, "best_metric", "What the evaluator judges by. By default its first metric.", {}),
        (flags.DEFINE_multi_string, "where", "Only these partitions, as in 'day>=2026-01-01 and country=de'.", {}),
        (flags.DEFINE_list, "columns", "Read only these columns.", {}),
        (flags.DEFINE_bool, "require_success", "Refuse a partition that has no _SUCCESS.", {}),
        (flags.DEFINE_string, "init_from", "Start from a checkpoint directory, an export or a .keras file.", {}),
        (flags.DEFINE_bool, "init_optimizer", "Take the optimizer's state from --init_from too.", {}),
        (flags.DEFINE_bool, "init_partial", "Variables that --init_from lacks, or that do not fit, start afresh.", {}),
        (flags.DEFINE_multi_string, "require", "Fail, with no export, unless as in 'test_accuracy>=0.9'.", {}),
    ):
        _define(define, name, defaults[name], text, **checks)


def setting(name: str, given: Any = None) -> Any:
    """A helper's argument if it was given, else the training flag of that name, else that flag's default."""
    if given is not None:
        return given
    if not _has_training_flags or (name in _OPTIONAL_DEFAULTS and FLAGS[name] is not _ours.get(name)):
        return _DEFAULTS[name]
    return FLAGS[name].value


def refuse(why: str, *names: str) -> None:
    """Raise UsageError if one of these training flags of ours is set, since this job would ignore it."""
    for name in names:
        if setting(name) != _DEFAULTS[name] and FLAGS[name].allow_override:
            raise UsageError(f"this job cannot honour --{name}: {why}")


def _with_underscores(arg: str) -> str:
    name, equals, value = arg.partition("=")
    spelled = name[2:].replace("-", "_")
    if name.startswith("--") and name[2:] not in FLAGS and (spelled in FLAGS or spelled.removeprefix("no") in FLAGS):
        return f"--{spelled}{equals}{value}"
    return arg


def parse(unused_args: Sequence[str] | None) -> None:
    """Parse the command line, or what an earlier parser left of it. An unknown flag is a UsageError."""
    args = list(sys.argv if unused_args is None else unused_args)
    if args and not args[0].startswith("-"):
        del args[0]  # the program's name
    if unused_args is None and FLAGS.is_parsed():
        args = _not_yet_parsed(args)
    if {"--help", "-h"}.intersection(args):
        print(FLAGS.main_module_help(), FLAGS.module_help(sys.modules[__name__]), sep="\n")
        raise SystemExit(0)
    try:
        FLAGS([sys.argv[0], *map(_with_underscores, args)])
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, list(FLAGS), 1)
        hint = f" Did you mean --{close[0]}?" if close else ""
        raise UsageError(f"the job has no flag --{error.flagname}.{hint}") from None
    except flags.Error as error:
        raise UsageError(str(error)) from None
    if setting("update") != "local":
        refuse("that needs --update local", "local_steps")
    if setting("init_from") is None:
        refuse("that needs --init_from", "init_optimizer", "init_partial")
    if setting("columns") == []:
        raise UsageError("--columns is empty. Is a variable in the command unset?")
    if setting("epochs") and FLAGS["train_steps"].using_default_value:
        FLAGS["train_steps"].value = None


def _not_yet_parsed(args: Sequence[str]) -> list[str]:
    """Flags that `tf.app.run` passed over, with their values. Parsing the others again would undo the job's changes."""
    left, known = [], False
    for arg in args:
        if arg.startswith("--"):
            name = arg[2:].partition("=")[0]
            known = name in FLAGS or name.removeprefix("no") in FLAGS
        if not known:
            left.append(arg)
    return left

"""Makes flags of settings, and a mapping of the flags that were given."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from typing import Any

from yarn_bootstrap.protocol.config import Limits, Login, Placement
from yarn_bootstrap.protocol.settings import Settings, flag_of

_GROUPS: dict[type[Settings], str] = {Limits: "limits", Placement: "on YARN", Login: "logging in"}


def add(parser: argparse.ArgumentParser, kind: type[Settings], command: str) -> None:
    unused = {"master": Login.fields(), "check": Limits.fields()}.get(command, [])
    fields = [each for each in kind.fields(command) if each not in unused]
    groups = {each: parser.add_argument_group(title) for each, title in _GROUPS.items() if issubclass(kind, each)}
    for field in fields:
        group = next((group for each, group in groups.items() if field in each.fields()), parser)
        if field.name == "job":
            parser.add_argument("job", metavar="JOB", nargs="?", help=field.metadata["help"])
        elif field.name == "args":
            parser.epilog = "What follows `--` goes to the job."
        else:
            group.add_argument(flag_of(field.name), default=None, **_how(field))
    if command in ("run", "submit", "sweep"):
        parser.add_argument(
            "--config", metavar="FILE", help="settings in TOML, named as these flags, with `job` and `args`"
        )


def _how(field: dataclasses.Field[Any]) -> dict[str, Any]:
    text, default = field.metadata["help"], field.default
    if field.metadata["parse"] is bool:
        return {"action": argparse.BooleanOptionalAction if default is None else "store_true", "help": text}
    if default == ():
        return {"action": "append", "metavar": field.metadata["metavar"], "help": f"{text}; repeatable"}
    shown = "" if default in (None, "", math.inf) else f" (default: {default})"
    return {"metavar": field.metadata["metavar"], "help": text + shown}


def given(args: argparse.Namespace, kind: type[Settings], command: str) -> dict[str, Any]:
    names = [*(field.name for field in kind.fields(command)), "config"]
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def typed(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """A setting's parser as a `type`, for a flag that only the command line has."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def add_run(parser: argparse.ArgumentParser, **how: Any) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's id, name or checkpoint directory", **how)

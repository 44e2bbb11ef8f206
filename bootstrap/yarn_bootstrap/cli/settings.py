"""Turns settings, from a TOML file or from Python, into the flags that they stand for."""

import argparse
import datetime
import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yarn_bootstrap.errors import UsageError

MAX_BYTES = 1 << 20
_LOCAL_PATHS = ("code", "file", "archive", "keytab", "env")


def load(path: str) -> dict[str, Any]:
    """Its local paths are relative to the file."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
        settings = tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"--config: cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"--config: {path} is not TOML in UTF-8: {error}") from None

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(anchored, value))
        is_relative = isinstance(value, str) and value and "://" not in value and not value.startswith("~")
        return str(Path(path).expanduser().parent / value) if is_relative else value

    is_file = str(settings.get("job")).endswith(".py")
    return settings | {key: anchored(settings[key]) for key in (*_LOCAL_PATHS, *["job"] * is_file) if key in settings}


def to_flags(parser: argparse.ArgumentParser, settings: Mapping[str, Any]) -> list[str]:
    known = {flag[2:]: action for action in parser._actions for flag in action.option_strings if flag != "--help"}
    flags = []
    for key, value in settings.items():
        name = key.replace("_", "-")
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]}?" if close else "The flags of the job go under `args`."
            raise UsageError(f"`{parser.prog}` has no setting {key}. {hint}")
        is_switch, is_repeatable = known[name].nargs == 0, isinstance(known[name].default, list)
        if value is None:
            continue
        if is_switch != isinstance(value, bool):
            raise UsageError(f"the setting {key} is {'true or false' if is_switch else 'no switch'}, and not {value!r}")
        if isinstance(value, Mapping | list | tuple) and not is_repeatable:
            raise UsageError(f"the setting {key} takes one value, not {value!r}")
        if isinstance(value, Mapping):
            value = [f"{variable}={_text(variable, each)}" for variable, each in value.items()]
        flags += [f"--{name}"] * value if is_switch else [f"--{name}={_text(key, each)}" for each in _listed(value)]
    return flags


def to_job_args(args: Any) -> list[str]:
    """From a list, which is taken as it is, or from the job's flags by name."""
    if isinstance(args, list | tuple):
        return [_text("args", each) for each in args]
    if not isinstance(args, Mapping):
        raise UsageError(f"`args` is a list of the job's arguments, or a table of its flags, not {args!r}")
    flags = []
    for name, value in args.items():
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no{name}")
        elif isinstance(value, list | tuple):  # our flags that may be repeated take commas too
            flags.append(f"--{name}={','.join(_text(name, each) for each in value)}")
        elif value is not None:
            flags.append(f"--{name}={_text(name, value)}")
    return flags


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str | int | float | os.PathLike | datetime.date):
        raise UsageError(f"the setting {key} holds a {type(value).__name__}, where a text or a number belongs")
    return str(value).lower() if isinstance(value, bool) else str(value)

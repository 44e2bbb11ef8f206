"""A job's arguments, as they are seen before the job has been imported and has parsed them."""

import math
import re
from collections.abc import Sequence
from typing import Any

from yarn_bootstrap import storage
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.storage.uris import split_list

_ALWAYS_OURS = ("ckp_dir", "data_dir", "eval_data", "export_dir")
PATH_FLAGS = (*_ALWAYS_OURS, "init_from", "validation_data")
OUTPUT_FLAGS = ("ckp_dir", "export_dir")
PLACE_FLAGS = ("job_name", "task_index", "ps_hosts", "worker_hosts")


def qualify_flag(name: str, value: str, on_cluster: bool) -> str:
    if not value.strip():
        raise UsageError(f"--{name} is empty. Is a variable in the command unset?")
    paths = split_list(value) if name in ("data_dir", "eval_data", "validation_data") else [value]
    return ",".join(storage.qualify(path, on_cluster) for path in paths)


def _divide(args: Sequence[str], names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The values of these flags, and all other arguments."""
    values, others, rest = [], [], iter(args)
    for arg in rest:
        flag, equals, value = arg.partition("=")
        if not (flag.startswith("-") and (name := flag.lstrip("-").replace("-", "_")) in names):
            others.append(arg)
        elif equals:
            values.append(value)
        elif (following := next(rest, None)) is not None:
            values.append(following)
        elif name in _ALWAYS_OURS:
            raise UsageError(f"--{name} needs a value")
    return values, others


def flag_values(args: Sequence[str], name: str) -> list[str]:
    return _divide(args, [name])[0]


def without(args: Sequence[str], *names: str) -> list[str]:
    return _divide(args, names)[1]


def typed(text: str, exactly: bool = False) -> str | int | float | bool:
    """What a value looks like. With `exactly`, it stays text unless it would be written in the same way again."""
    value: str | int | float | bool = {"true": True, "false": False}.get(text.lower(), text)
    if re.fullmatch(r"-?(0|[1-9]\d{0,18})", text):
        value = int(text)
    elif re.fullmatch(r"-?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?", text, re.IGNORECASE) and math.isfinite(float(text)):
        value = float(text)
    return text if exactly and str(value).lower() != text else value


def by_name(args: Sequence[str]) -> dict[str, str | int | float | bool]:
    """A flag that is repeated has all its values, with commas between. What follows no flag is under `args`."""
    found: dict[str, list[str]] = {}
    waiting = None  # the values of a flag that had no `=`
    for arg in args:
        if flag := re.fullmatch(r"--?([^\W\d][^=]*)(?:=(.*))?", arg, re.DOTALL):
            (values := found.setdefault(flag[1].replace("-", "_"), [])).append("true" if flag[2] is None else flag[2])
            waiting = values if flag[2] is None else None
        elif waiting:
            waiting[-1], waiting = arg, None
        else:
            found.setdefault("args", []).append(arg)
    return {name: typed(",".join(values)) for name, values in found.items()}


def path_flag(args: Sequence[str], name: str, on_cluster: bool) -> str | None:
    """The full URI that a job's arguments give for one of our path flags, if they give any."""
    values = flag_values(args, name)
    return qualify_flag(name, values[-1], on_cluster) if values else None


def data_flags(args: Sequence[str], on_cluster: bool) -> tuple[str | None, str | None, list[str], bool, Any, Any]:
    """What they give for --data_dir, --eval_data, --where, --require_success, to hold files out, and for a snapshot."""
    data = path_flag(args, "data_dir", on_cluster)
    switches = [arg for arg in args if re.fullmatch(r"--(no)?require[-_]success(=.*)?", arg)]
    is_required = bool(switches and re.fullmatch(r"--require.success(=(true|t|1))?", switches[-1], re.IGNORECASE))
    held_out: dict[str, Any] = {name: flag_values(args, name) for name in ("validation_where", "test_where")}
    if any(flag_values(args, "validation_data")[-1:]):
        held_out["validation_data"] = path_flag(args, "validation_data", on_cluster)
    version = tuple(next(reversed(flag_values(args, name)), None) for name in ("data_version", "data_as_of"))
    eval_data = data and path_flag(args, "eval_data", on_cluster)
    return data, eval_data, flag_values(args, "where"), is_required, held_out, version

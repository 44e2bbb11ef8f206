"""The path flags of a job, as a launcher sees them before the job has been imported."""

import re
from collections.abc import Sequence

from yarn_bootstrap import storage
from yarn_bootstrap.data.files import sizes_of
from yarn_bootstrap.data.tables.directory import find_parts
from yarn_bootstrap.data.tables.partitions import BadCondition, Selection
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.storage.uris import split_list

_ALWAYS_OURS = ("ckp_dir", "data_dir", "eval_data", "export_dir")
PATH_FLAGS = (*_ALWAYS_OURS, "init_from")


def qualify_flag(name: str, value: str, on_cluster: bool) -> str:
    if not value.strip():
        raise UsageError(f"--{name} is empty. Is a variable in the command unset?")
    paths = split_list(value) if name in ("data_dir", "eval_data") else [value]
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


def path_flag(args: Sequence[str], name: str, on_cluster: bool) -> str | None:
    """The full URI that a job's arguments give for one of our path flags, if they give any."""
    values = flag_values(args, name)
    return qualify_flag(name, values[-1], on_cluster) if values else None


def check_data(args: Sequence[str], on_cluster: bool) -> dict[str, int]:
    """The sizes of the files that the arguments name. Raises DataError if the data is missing, unfinished or empty."""
    if not (data := path_flag(args, "data_dir", on_cluster)):
        return {}
    eval_data = path_flag(args, "eval_data", on_cluster)
    switches = [arg for arg in args if re.fullmatch(r"--(no)?require[-_]success(=.*)?", arg)]
    is_required = bool(switches and re.fullmatch(r"--require.success(=(true|t|1))?", switches[-1], re.IGNORECASE))
    try:
        parts = find_parts(data, eval_data, Selection.parse(flag_values(args, "where") or None, is_required))
    except BadCondition:  # the job may have a --where of its own. If it has not, it says the same
        parts = find_parts(data, eval_data)
    return sizes_of([*parts.train, *parts.test])

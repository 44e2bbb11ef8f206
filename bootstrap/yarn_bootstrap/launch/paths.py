"""The path flags of a job, as a launcher sees them before the job has been imported."""

from collections.abc import Sequence

from yarn_bootstrap import storage
from yarn_bootstrap.data.listing import find_parts, split_list
from yarn_bootstrap.errors import UsageError


def qualify_flag(name: str, value: str, on_cluster: bool) -> str:
    if not value.strip():
        raise UsageError(f"--{name} is empty. Is a variable in the command unset?")
    paths = split_list(value) if name in ("data_dir", "eval_data") else [value]
    return ",".join(storage.qualify(path, on_cluster) for path in paths)


def path_flag(args: Sequence[str], name: str, on_cluster: bool) -> str | None:
    """The full URI that a job's arguments give for one of our path flags, if they give any."""
    found = None
    for arg, following in zip(args, [*args[1:], None], strict=False):
        flag, equals, value = arg.partition("=")
        if flag.startswith("-") and flag.lstrip("-").replace("-", "_") == name:
            if not equals and following is None:
                raise UsageError(f"--{name} needs a value")
            found = value if equals else following
    return None if found is None else qualify_flag(name, found, on_cluster)


def check_data(args: Sequence[str], on_cluster: bool) -> None:
    """Raise DataError if the data that the arguments name is missing or empty."""
    if data := path_flag(args, "data_dir", on_cluster):
        find_parts(data, path_flag(args, "eval_data", on_cluster))

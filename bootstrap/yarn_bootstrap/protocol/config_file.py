"""Reads the TOML file of `--config`."""

import tomllib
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

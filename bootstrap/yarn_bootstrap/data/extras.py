"""Imports the libraries that only some tables need."""

import importlib
from typing import Any

from yarn_bootstrap.errors import UsageError


def load(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"this table needs the package {(error.name or module).partition('.')[0]}, here and in any --env.\n"
            f'  In a clone of yarn-bootstrap: pip install ".[{extra}]"'
        ) from error

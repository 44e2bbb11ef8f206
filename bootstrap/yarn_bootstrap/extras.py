"""Imports the libraries that only some users need."""

import importlib
from typing import Any

from yarn_bootstrap.errors import UsageError


def missing(package: str, extra: str, asker: str, where: str = "") -> UsageError:
    return UsageError(
        f'{asker} needs the package {package}{where}.\n  In a clone of yarn-bootstrap: pip install ".[{extra}]"'
    )


def load(module: str, extra: str, asker: str = "this table", where: str = ", here and in any --env") -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing((error.name or module).partition(".")[0], extra, asker, where) from error

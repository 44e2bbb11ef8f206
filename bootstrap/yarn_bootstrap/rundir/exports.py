"""A folder of exports as TensorFlow Serving reads it: one SavedModel in each numbered folder. Needs no TensorFlow."""

import json
from typing import Any

from yarn_bootstrap import storage
from yarn_bootstrap.errors import DataError

ABOUT = "assets.extra/yarn-bootstrap.json"  # TensorFlow leaves this folder to other tools
ABOUT_VERSION = 1


def numbered(folder: str) -> dict[int, str]:
    """The versions' URIs by number, oldest first."""
    names = {storage.name(entry.uri): entry.uri for entry in storage.listdir(folder)}
    return dict(sorted((int(name), uri) for name, uri in names.items() if name.isascii() and name.isdecimal()))


def publish(stage: str, folder: str) -> str:
    """Rename a finished SavedModel to the next number, also if another run is doing the same."""
    number = max(numbered(folder), default=0)
    while True:
        number += 1
        try:
            storage.rename(stage, version := storage.join(folder, str(number)))
            return version
        except FileExistsError:
            if not storage.stat(version):
                raise


def about(version: str) -> dict[str, Any]:
    """What we noted beside an export. It is empty for one that another tool wrote."""
    uri = storage.join(version, ABOUT)
    if not storage.stat(uri):
        return {}
    try:
        noted = json.loads(storage.read_bytes(uri))
        if noted["version"] > ABOUT_VERSION:
            raise DataError(f"{uri} was written by a newer yarn-bootstrap. Upgrade this one.")
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"cannot read {uri}: {error}") from error
    return noted

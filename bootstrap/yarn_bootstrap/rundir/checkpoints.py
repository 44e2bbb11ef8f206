"""The files of the checkpoints in a folder, and the commit marker that makes each one count. Needs no TensorFlow.

The marker, `model.ckpt-STEP.commit`, is JSON with the format's version, each file's size and the data position.
Its `attachment`, if it has one, names a file in the same folder that is part of the model. One that has
`tables` is of version 2, so that a release which would leave them out refuses it.
"""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

from yarn_bootstrap import storage
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.storage import documents

VERSION, VERSION_WITH_TABLES = 1, 2
# In a --ckp_dir: the best one, one whose weights a callback has set, and two kinds of state that they rest on.
FOLDERS = BEST, RESULT, STATISTICS, CALLBACKS = "best", "result", "_statistics", "_callbacks"
SNAPSHOTS = "snapshots"  # in a position
_NAME = re.compile(r"model\.ckpt-(\d+)(\.commit|\.damaged|\.meta|\.index|\.data-\d+-of-\d+|_temp)")
_KEPT = {".commit", ".damaged", ".meta"}


def prefix_of(folder: str, step: int) -> str:
    return storage.join(folder, f"model.ckpt-{step}")


def run_folder(folder: str) -> str:
    """The --ckp_dir that a folder of checkpoints is, or is in."""
    return storage.parent(folder) if storage.name(folder) in (BEST, RESULT) else folder


def sizes(folder: str) -> dict[int, dict[str, int]]:
    """By step, oldest first, and suffix."""
    found: dict[int, dict[str, int]] = {}
    for entry in storage.listdir(folder):
        if match := _NAME.fullmatch(storage.name(entry.uri)):
            found.setdefault(int(match[1]), {})[match[2]] = entry.size
    return dict(sorted(found.items()))


def committed(found: Mapping[int, Mapping[str, int]]) -> list[int]:
    return [step for step, files in found.items() if ".commit" in files]


def unfinished(found: Mapping[int, Mapping[str, int]]) -> dict[int, list[str]]:
    """The suffixes that saves which broke off have left, by step. What a plain Saver wrote is none of those."""
    oldest = min(committed(found), default=math.inf)
    return {
        step: [suffix for suffix in files if suffix == "_temp" or (step > oldest and not _KEPT.intersection(files))]
        for step, files in found.items()
    }


def snapshots(folder: str | None) -> dict[str, Any]:
    """The pins of the tables that the newest checkpoint's data position is in. Damage is for `restore` to report."""
    for step in reversed(committed(sizes(folder))) if folder and storage.stat(folder) else ():
        with contextlib.suppress(DataError):
            return read(prefix_of(folder or "", step))["position"].get(SNAPSHOTS, {})
    return {}


def read(prefix: str, files: Mapping[str, int] | None = None, suffix: str = ".commit") -> dict[str, Any]:
    """Raises DataError if the marker is damaged, or if `files` are given and are not those that it lists."""
    try:
        marker = documents.read(prefix + suffix, VERSION_WITH_TABLES)
    except DataError as error:
        raise DataError(f"its commit marker cannot be read: {error.__cause__}") from error
    if files and (wrong := [name for name, size in marker["files"].items() if files.get(name) != size]):
        raise DataError(f"its {wrong[0]} file is missing or has the wrong size")
    return marker

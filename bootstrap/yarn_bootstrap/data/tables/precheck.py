"""Looks at a job's data before the job has been imported, by what its arguments seem to say."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from yarn_bootstrap.data.comparing import BadCondition
from yarn_bootstrap.data.files import sizes_of
from yarn_bootstrap.data.tables.directory import HeldOut, find_parts
from yarn_bootstrap.data.tables.partitions import Selection
from yarn_bootstrap.data.tables.snapshots import Pin, Versions
from yarn_bootstrap.errors import DataError, UsageError


def check_data(
    data: str | None,
    eval_data: str | None,
    where: Sequence[str],
    require_success: bool,
    held_out: Mapping[str, Any] = {},
    version: tuple[str | None, str | None] = (None, None),
    *,
    pins: Callable[[], dict[str, Pin]] = dict,
    hive: dict[str, Any] | None = None,
) -> dict[str, int]:
    """The sizes of a job's input files. Raises DataError if the data is missing, unfinished or empty.

    `pins` gives the snapshots that the job would resume with. `hive` gets what the metastore says.
    """
    if not data:
        return {}
    hive = {} if hive is None else hive
    number = int(version[0]) if version[0] and re.fullmatch(r"-?\d{1,20}", version[0]) else None

    def listed(asked: Callable[[], Versions]) -> dict[str, int]:
        try:
            parts = find_parts(data, eval_data, Selection.parse(where, require_success, versions=asked()))
        except BadCondition:  # the job may have a --where of its own. If it has not, it says the same
            parts = find_parts(data, eval_data, Selection(versions=asked()))
        if any(held_out.values()):
            try:
                selection = Selection.parse(where, require_success, versions=asked())
                parts = find_parts(data, eval_data, selection, HeldOut(**held_out))
            except (BadCondition, DataError) as error:  # these too may be the job's own flags, so its tasks decide
                logging.warning("%s", error)
        return sizes_of([*parts.train, *parts.test, *parts.validation])

    try:
        return listed(lambda: Versions(number, version[1], hive=hive))
    except UsageError:
        if version == (None, None):
            raise
        return listed(lambda: Versions(hive=hive))  # and so may these
    except DataError:
        if not (pinned := pins()):
            raise
        return listed(lambda: Versions(number, version[1], pinned, hive))

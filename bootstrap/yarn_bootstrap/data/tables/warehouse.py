"""Finds the files of a table that has a log or a metastore to say which they are."""

import logging
from concurrent.futures import ThreadPoolExecutor

from yarn_bootstrap import extras, storage
from yarn_bootstrap.data import changes
from yarn_bootstrap.data.files import DataFile, InTable
from yarn_bootstrap.data.tables import folders
from yarn_bootstrap.data.tables.glob import Glob
from yarn_bootstrap.data.tables.partitions import Selection
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.storage import uris

METADATA_FILES = (".metadata.json", ".metadata.json.gz")


def files(path: str, selection: Selection) -> list[DataFile] | None:
    """None if `path` names no such table."""
    if uris.split(path)[0] == "hive":
        found = _of_hive(path.lower(), selection)
    elif kind := _kind_of(path):
        found = _of_log(kind, path, path, selection)
    else:
        return None
    if not found:
        why = (
            f"{selection.flag} {selection.where!r} matches no data in"
            if selection.conditions
            else "there are no records in"
        )
        raise DataError(f"{why} {path}")
    return found


def _kind_of(path: str) -> str | None:
    if not (entry := storage.stat(path)) or not entry.is_dir:
        return "iceberg" if entry and path.endswith(METADATA_FILES) else None
    if storage.stat(storage.join(path, "_delta_log")):
        return "delta"
    metadata = storage.stat(storage.join(path, "metadata"))
    entries = storage.listdir(metadata.uri) if metadata and metadata.is_dir else []
    return "iceberg" if any(entry.uri.endswith(METADATA_FILES) for entry in entries) else None


def _of_log(kind: str, table: str, path: str, selection: Selection) -> list[DataFile]:
    """An older snapshot's files may have been cleaned up, which should not show only hours later."""
    is_older = selection.versions.pinned(table) or selection.versions.asked is not None
    found = extras.load(f"{__package__}.{kind}", kind).files(table, path, selection)
    owners = {file.uri: file for file in found if is_older}
    for file in found if is_older else ():
        owners |= {each.uri: file for each in file.table.deletes if each.kind != "inline"}
    with ThreadPoolExecutor(8) as pool:
        listed = pool.map(lambda folder: storage.listdir(folder, missing_ok=True), set(map(storage.parent, owners)))
        names = {uris.split(entry.uri)[2] for entries in listed for entry in entries}
    for uri, file in owners.items():
        if uris.split(uri)[2] not in names and not storage.stat(uri):
            raise changes.gone(uri, file)
    return found


def _of_hive(table: str, selection: Selection) -> list[DataFile]:
    from yarn_bootstrap.data.tables import hive

    if isinstance(found := hive.folders(table, selection), hive.Elsewhere):
        return _of_log(found.kind, table, found.path, selection)

    def listed(folder: str, inside: InTable) -> list[DataFile]:
        if not storage.stat(folder):
            logging.warning("%s has no rows in %s, since that folder is missing", table, folder)
            return []
        glob = Glob(folder, Selection())
        entries = folders.data_entries(glob)
        if selection.require_success:
            glob.require_success([entry.uri for entry in entries])
        return [DataFile(entry.uri, entry.size, mtime=entry.mtime, table=inside) for entry in entries]

    with ThreadPoolExecutor(8) as pool:
        return [file for some in pool.map(lambda pair: listed(*pair), found) for file in some]

"""What the commands that read data share."""

from yarn_bootstrap import storage
from yarn_bootstrap.data.files import DataFile
from yarn_bootstrap.data.tables.directory import find_files
from yarn_bootstrap.data.tables.partitions import Selection
from yarn_bootstrap.data.tables.snapshots import Versions
from yarn_bootstrap.protocol.commands import Reading
from yarn_bootstrap.storage.uris import split_list


def files_in(paths: list[str], given: Reading) -> dict[DataFile, str]:
    is_list = "://" in paths[0].partition(",")[2] or paths[0].lower().startswith("hive:")
    if len(paths) == 1 and (is_list or not storage.stat(storage.qualify(paths[0], False))):
        paths = split_list(paths[0])
    selection = Selection.parse(
        given.where, given.require_success, versions=Versions(given.data_version, given.data_as_of)
    )
    return find_files([storage.qualify(path, on_cluster=False) for path in paths], selection)

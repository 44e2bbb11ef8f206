"""Notices a file that changes while it is being read. A split is a byte range, which means nothing in other bytes."""

import functools
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import google_crc32c

from yarn_bootstrap import storage
from yarn_bootstrap.data.files import DataFile, Signature
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.storage import uris

NEWEST_FILES = 256  # that get a checksum, as the likeliest to be appended to
TOTAL_BYTES, LEAST_BYTES = 32 << 20, 16 << 10  # that checksums cover, in all and of one file
STRETCHES = 4


def signed(files: Sequence[DataFile], also: Collection[int] = ()) -> list[DataFile]:
    """The files with a signature each. The newest have a checksum in it, as have those at the indexes in `also`."""
    chosen = {*sorted(range(len(files)), key=lambda index: -files[index].mtime)[:NEWEST_FILES], *also}
    width = max(LEAST_BYTES, TOTAL_BYTES // max(1, len(chosen))) // STRETCHES
    with ThreadPoolExecutor(8) as pool:
        summed = dict(zip(chosen, pool.map(lambda index: _sign(files[index], width), chosen), strict=True))
    return [summed.get(index) or _sign(file, 0) for index, file in enumerate(files)]


def _sign(file: DataFile, width: int) -> DataFile:
    labels = file.labels and _sign(file.labels, width)
    if not file.mtime:  # it is from no listing
        return file
    if not width:
        return replace(file, labels=labels, signature=Signature())
    entry = _stat(file)
    if entry.size > file.size:  # appended to or replaced, which nothing could tell apart later
        file = replace(file, size=entry.size, mtime=entry.mtime)
    elif (entry.size, entry.mtime) != (file.size, file.mtime) and _has_own_time(file.uri):
        raise changed(file, "changed" if entry.size == file.size else "became shorter")
    return replace(file, labels=labels, signature=Signature(width, _checksum(file.uri, file.size, width)))


def _checksum(uri: str, size: int, width: int) -> int:
    width, checksum = min(width, -(-size // STRETCHES)), 0
    with storage.open_input(uri) as file:
        for number in range(STRETCHES):
            file.seek((size - width) * number // (STRETCHES - 1))
            checksum = google_crc32c.extend(checksum, file.read(width))
    return checksum


def _stat(file: DataFile) -> storage.Entry:
    if not (entry := storage.stat(file.uri)):
        raise changed(file, "was removed")
    return entry


def _has_own_time(uri: str) -> bool:
    """Any other may be each node's own copy, or get its time from a store that rounds it in two ways."""
    return uris.split(uri)[0] in ("", *uris.HADOOP_SCHEMES)


def check(file: DataFile) -> None:
    """Raises DataError unless the listed bytes are still the same ones. More may follow them."""
    if file.signature is None:
        return
    entry = _stat(file)
    if entry.size < file.size:
        raise changed(file, "became shorter")
    if (entry.size, entry.mtime) != (file.size, file.mtime) and not _is_same(file, file.signature, entry):
        raise changed(file, "changed")


@functools.lru_cache(1024)
def _is_same(file: DataFile, signature: Signature, now: storage.Entry) -> bool:
    has_grown, is_covered = now.size > file.size, STRETCHES * signature.width >= file.size
    if not has_grown and not is_covered and _has_own_time(file.uri):
        return False  # it was written again, and may differ between the stretches
    if not signature.width:
        return not has_grown
    return _checksum(file.uri, file.size, signature.width) == signature.checksum


def gone(uri: str, file: DataFile) -> DataError:
    """`uri` is a file of a table, or one that says which of its rows are deleted."""
    return DataError(
        f"cannot read {file.table and file.table.snapshot}: its file {uri} is gone.\n"
        "  VACUUM, or the expiry of snapshots, removes what only older versions need. For the newest, leave out"
        " --data_version and --data_as_of, and use a new --ckp_dir or add --reset_data_position."
    )


def changed(file: DataFile, how: str) -> DataError:
    if how == "was removed" and file.table and file.table.snapshot.version is not None:
        return gone(file.uri, file)
    advice = "Run again once whatever writes it has finished."
    return DataError(f"cannot read {file.uri}\n  It {how} after the files were listed. {advice}")

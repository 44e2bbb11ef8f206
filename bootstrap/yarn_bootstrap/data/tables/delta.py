"""The files of a Delta Lake table. `deltalake` replays a local copy of its log, which our own storage fetches."""

import bisect
import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from yarn_bootstrap import extras, scratch, storage
from yarn_bootstrap.data import conditions, table_schemas
from yarn_bootstrap.data.files import Condition, DataFile, Deletes, InTable, Snapshot
from yarn_bootstrap.data.formats import arrow_cells, deletes
from yarn_bootstrap.data.tables.partitions import Selection
from yarn_bootstrap.data.tables.snapshots import Versions
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.storage import uris

LOG = "_delta_log"
READER_VERSION = 3
FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"}
FEATURES |= {"v2Checkpoint", "vacuumProtocolCheck"}
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.([-\w]{36}))?\.(?:parquet|json)")


class _Log:
    def __init__(self, folder: str) -> None:
        self.folder = storage.join(folder, LOG)
        self.commits: dict[int, storage.Entry] = {}
        parts: dict[tuple[int, int, str], list[storage.Entry]] = {}
        for entry in storage.listdir(self.folder):
            if match := _COMMIT.fullmatch(name := storage.name(entry.uri)):
                self.commits[int(match[1])] = entry
            elif (match := _CHECKPOINT.fullmatch(name)) and entry.size:
                parts.setdefault((int(match[1]), int(match[2] or 1), match[3] or ""), []).append(entry)
        self.checkpoints = {version: some for (version, count, _), some in parts.items() if len(some) == count}
        if not (self.commits or self.checkpoints):
            raise DataError(f"cannot read {folder}: it is a Delta Lake table whose log has no commit")
        self.newest = max([*self.commits, *self.checkpoints])

    def as_of(self, table: str, versions: Versions) -> int:
        """A commit's time is in the commit if the table is set up for that, and otherwise that of its file."""
        numbers = sorted(self.commits)
        latest = dict(zip(numbers, np.maximum.accumulate([self.commits[n].mtime for n in numbers]), strict=True))

        def time_of(number: int) -> float:
            with storage.open_input(self.commits[number].uri) as file:
                stated = re.search(rb'"inCommitTimestamp" *: *(\d+)', file.read(1 << 16).partition(b"\n")[0])
            return int(stated[1]) / 1000 if stated else latest[number]

        if not (count := bisect.bisect_right(numbers, versions.time or 0, key=time_of)):
            raise versions.too_early(table, time_of(numbers[0]))
        return numbers[count - 1]

    def behind(self, version: int) -> list[storage.Entry] | None:
        """The files that make up a version, or None if some are gone."""
        start = max((number for number in self.checkpoints if number <= version), default=-1)
        later = range(start + 1, version + 1)
        if version < 0 or version > self.newest or any(number not in self.commits for number in later):
            return None
        own = [self.commits[start]] if start == version and start in self.commits else []
        return [*self.checkpoints.get(start, ()), *own, *(self.commits[number] for number in later)]

    def copy(self, entries: list[storage.Entry], local: Path) -> None:
        def fetch(name: str) -> Path:
            (path := local / LOG / name).parent.mkdir(parents=True, exist_ok=True)
            with storage.open_input(storage.join(self.folder, name)) as file:
                file.download(str(path))
            return path

        with ThreadPoolExecutor(8) as pool:
            paths = list(pool.map(fetch, (storage.name(entry.uri) for entry in entries)))
            sidecars = [each for path in paths if ".checkpoint." in path.name for each in _sidecars(path)]
            list(pool.map(fetch, (f"_sidecars/{storage.name(unquote(each))}" for each in sidecars)))


def _sidecars(checkpoint: Path) -> list[str]:
    if checkpoint.suffix == ".json":
        actions = [json.loads(line) for line in checkpoint.read_bytes().splitlines() if line.strip()]
    elif "sidecar" in pyarrow.parquet.read_schema(checkpoint).names:
        actions = pyarrow.parquet.read_table(checkpoint, columns=["sidecar"]).drop_null().to_pylist()
    else:
        actions = []
    return [action["sidecar"]["path"] for action in actions if action.get("sidecar")]


def files(table: str, folder: str, selection: Selection) -> list[DataFile]:
    deltalake, log, versions = extras.load("deltalake", "delta"), _Log(folder), selection.versions
    if pin := versions.pinned(table):
        version = pin["version"]
    else:
        version = log.as_of(table, versions) if versions.as_of else versions.number
    version = log.newest if version is None else version
    if not (entries := log.behind(version)):
        why = f"its newest is {log.newest}" if version > log.newest else "its log no longer has all of that"
        raise versions.missing(table, version, why)
    with scratch.folder() as local:
        try:
            log.copy(entries, local)
            opened = deltalake.DeltaTable(local, version)
            _refuse_features(table, opened.protocol())
            mapping = opened.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
            schema = pa.schema(table_schemas.from_spark(json.loads(opened.schema().to_json()), mapping))
            added = pa.table(opened.get_add_actions()).combine_chunks()
        except (deltalake.exceptions.DeltaError, ValueError, LookupError) as error:
            raise DataError(
                f"cannot read the Delta Lake log of {table}: {str(error).replace(str(local), folder):.1000}"
            ) from error
    snapshot = Snapshot(table, version, None, table_schemas.dump(schema), (entries[-1].uri, entries[-1].size))
    snapshot = versions.pin(snapshot, log.newest)
    return (
        _files(snapshot, folder, added, conditions.bound(selection.conditions, selection.flag, schema, table))
        if len(added)
        else []
    )


def _refuse_features(table: str, protocol: Any) -> None:
    unknown = sorted(set(protocol.reader_features or ()) - FEATURES)
    if unknown or protocol.min_reader_version > READER_VERSION:
        what = f"the feature {', '.join(unknown)}" if unknown else f"reader version {protocol.min_reader_version}"
        raise DataError(f"cannot read {table}: it needs {what} of Delta Lake.\n  Export it to Parquet with Spark.")


def _fields(added: pa.Table, name: str) -> dict[str, pa.Array]:
    if name not in added.column_names:
        return {}
    column = added[name].combine_chunks()
    return dict(zip((field.name for field in column.type), column.flatten(), strict=True))


def _files(snapshot: Snapshot, folder: str, added: pa.Table, asked: list[Condition]) -> list[DataFile]:
    partition, schema = _fields(added, "partition"), table_schemas.load(snapshot.schema)
    where = tuple(each for each in asked if each.column not in partition)
    keep = conditions.all_hold([each for each in asked if each not in where], partition, len(added))
    least, most = _fields(added, "min"), _fields(added, "max")
    for condition in where:
        field = schema.field(condition.column)
        name = (field.metadata or {}).get(b"stored", field.name.encode()).decode()
        # Other statistics are cut short, rounded, or leave out NaN.
        if name in least and name in most and (pa.types.is_integer(field.type) or pa.types.is_temporal(field.type)):
            is_time = pa.types.is_timestamp(field.type)
            high = pc.add(most[name], pa.scalar(1000, pa.duration("us"))) if is_time else most[name]
            keep &= conditions.may_hold(condition, least[name], high)
    chosen = added.select([n for n in ("path", "size_bytes", "deletion_vector") if n in added.column_names]).filter(
        keep
    )
    texts = [arrow_cells.texts_of(column.filter(keep)) for column in partition.values()]
    found = []
    for row, *values in zip(chosen.to_pylist(), *texts, strict=True):
        gone = (_deletes(folder, vector),) if (vector := row.get("deletion_vector")) else ()
        table = InTable(snapshot, tuple(zip(partition, values, strict=True)), gone, where=where)
        found.append(DataFile(_uri(folder, row["path"]), row["size_bytes"], table=table))
    return found


def _uri(folder: str, path: str) -> str:
    """A shallow clone has whole URIs."""
    scheme = uris.split(path := unquote(path))[0]
    return storage.qualify(path, on_cluster=True) if scheme else path if path[0] == "/" else storage.join(folder, path)


def _deletes(folder: str, vector: dict[str, Any]) -> Deletes:
    kind, text, size = vector["storageType"], vector["pathOrInlineDv"], vector["sizeInBytes"]
    if kind == "u":
        name = f"deletion_vector_{uuid.UUID(bytes=deletes.from_z85(text[-20:]))}.bin"
        return Deletes("vector", storage.join(folder, text[:-20], name), size, vector["offset"] or 0)
    if kind not in ("i", "p"):
        raise DataError(f"cannot read {folder}: it has a deletion vector of the unknown storage type {kind!r}")
    return (
        Deletes("inline", text, size, 0)
        if kind == "i"
        else Deletes("vector", _uri(folder, text), size, vector["offset"] or 0)
    )

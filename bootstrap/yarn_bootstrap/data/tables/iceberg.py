"""The files of an Iceberg table, by its metadata and its manifests, which `pyiceberg` reads through our own storage."""

import collections
import gzip
import io
import itertools
import json
import re
from typing import Any

import pyarrow as pa
from pyiceberg import expressions
from pyiceberg.io import FileIO, InputFile
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFileContent, FileFormat
from pyiceberg.schema import index_by_id
from pyiceberg.table import ManifestGroupPlanner
from pyiceberg.table.delete_file_index import DeleteFileIndex
from pyiceberg.table.metadata import TableMetadataUtil
from pyiceberg.transforms import IdentityTransform

from yarn_bootstrap import storage
from yarn_bootstrap.data import comparing, conditions, table_schemas
from yarn_bootstrap.data.files import Condition, DataFile, Deletes, InTable, Snapshot
from yarn_bootstrap.data.formats import arrow_cells
from yarn_bootstrap.data.tables.partitions import Selection
from yarn_bootstrap.data.tables.snapshots import Versions
from yarn_bootstrap.errors import BootstrapError, DataError
from yarn_bootstrap.storage import uris

FORMAT_VERSION = 3
_METADATA = re.compile(r"(?:v(\d+)|(\d+)-[-\w]+)(?:\.gz)?\.metadata\.json(?:\.gz)?")
_PREDICATES = {"=": "EqualTo", "==": "EqualTo", "!=": "NotEqualTo", "<>": "NotEqualTo", "<": "LessThan"}
_PREDICATES |= {"<=": "LessThanOrEqual", ">": "GreaterThan", ">=": "GreaterThanOrEqual"}


class _Input(InputFile):
    def __len__(self) -> int:
        return len(storage.read_bytes(self.location))

    def exists(self) -> bool:
        return bool(storage.stat(self.location))

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(storage.read_bytes(self.location))


class _Files(FileIO):
    """A table that was copied still names its old place. What lies under that is sought under the new one."""

    def __init__(self, written: str, folder: str) -> None:
        super().__init__()
        self._written, self._folder = uris.split(written.rstrip("/") + "/"), folder

    def uri(self, path: str) -> str:
        (scheme, authority, rest), (own_scheme, own_authority, own) = uris.split(path), self._written
        is_alike = (scheme or "file") == (own_scheme or "file") and authority in ("", own_authority)
        if (is_alike or not own_scheme) and rest.startswith(own):
            return storage.join(self._folder, rest.removeprefix(own))
        return storage.qualify(path, on_cluster=bool(scheme or uris.split(self._folder)[0]))

    def new_input(self, location: str) -> InputFile:
        return _Input(self.uri(location))

    def new_output(self, location: str) -> Any:
        raise PermissionError(location)

    def delete(self, location: Any) -> None:
        raise PermissionError(location)


class _Planner(ManifestGroupPlanner):
    def _build_metrics_evaluator(self) -> Any:
        """An equality delete counts whatever its other columns hold."""
        may_match = super()._build_metrics_evaluator()
        return lambda file: file.content != DataFileContent.DATA or may_match(file)


def _newest_metadata(folder: str) -> storage.Entry:
    found = collections.defaultdict(list)
    for entry in storage.listdir(storage.join(folder, "metadata")):
        if match := _METADATA.fullmatch(storage.name(entry.uri)):
            found[int(match[1] or match[2])].append(entry)
    if len(newest := found[max(found, default=0)]) != 1:
        raise DataError(
            f"cannot tell which metadata file of {folder} is the current one: {len(newest)} have the highest number.\n"
            "  Name the table as hive://DB.TABLE, or name its .metadata.json file."
        )
    return newest[0]


def files(table: str, path: str, selection: Selection) -> list[DataFile]:
    """`path` is the table's folder, or a metadata file."""
    if not (entry := storage.stat(path)):
        raise DataError(f"cannot read {table}: there is no file or folder at {path}")
    folder = path if entry.is_dir else None
    entry = _newest_metadata(path) if entry.is_dir else entry
    try:
        data = storage.read_bytes(entry.uri)
        document = json.loads(gzip.decompress(data) if ".gz" in storage.name(entry.uri) else data)
        _refuse_features(table, document)
        metadata = TableMetadataUtil.parse_obj(document)
        if not folder:
            is_inside = path == table and storage.name(storage.parent(entry.uri)) == "metadata"
            folder = (
                storage.parent(storage.parent(entry.uri)) if is_inside else storage.qualify(metadata.location, True)
            )
        return _Table(table, metadata, _Files(metadata.location, folder), selection.versions).files(selection, entry)
    except FileNotFoundError as error:
        raise DataError(f"cannot read {table}: {error}. Its snapshot may have been expired meanwhile.") from error
    except (BootstrapError, OSError):
        raise
    except Exception as error:  # pyiceberg has no base class for what it cannot read
        raise DataError(
            f"cannot read the Iceberg metadata of {table}: {type(error).__name__}: {error!s:.1000}"
        ) from error


def _refuse_features(table: str, document: dict[str, Any]) -> None:
    what = f"format version {number}" if (number := document["format-version"]) > FORMAT_VERSION else None
    if document.get("encryption-keys") or "encryption.key-id" in document.get("properties", {}):
        what = "encryption"
    if what:
        raise DataError(f"cannot read {table}: it needs {what} of Iceberg.\n  Export it to Parquet with Spark.")


def _chosen(table: str, metadata: Any, versions: Versions) -> tuple[Any, int]:
    """A snapshot, and the id of the schema to read it with. As in Spark, an older one has the schema of its time."""
    if pin := versions.pinned(table):
        number = pin["version"]
    elif versions.as_of and metadata.snapshot_log:
        if not (before := [each for each in metadata.snapshot_log if each.timestamp_ms <= 1000 * (versions.time or 0)]):
            raise versions.too_early(table, metadata.snapshot_log[0].timestamp_ms / 1000)
        number = before[-1].snapshot_id
    elif (number := versions.number) is None:
        return metadata.current_snapshot(), metadata.current_schema_id
    if not (snapshot := metadata.snapshot_by_id(number)):
        known = ", ".join(str(each.snapshot_id) for each in metadata.snapshot_log[-3:])
        raise versions.missing(table, number, f"it has expired, or never was. The last snapshots' ids are {known}")
    schema_id = pin["schema_id"] if pin else snapshot.schema_id
    return snapshot, metadata.current_schema_id if schema_id is None else schema_id


class _Table:
    def __init__(self, name: str, metadata: Any, files: _Files, versions: Versions) -> None:
        self._name, self._files = name, files
        self._snapshot, schema_id = _chosen(name, metadata, versions)
        self._metadata = metadata.model_copy(update={"current_schema_id": schema_id})
        self._schema = self._arrow_schema()

    def _arrow_schema(self) -> pa.Schema:
        """With the columns that have been dropped, each under a name that no other can have."""
        metadata, own = self._metadata, self._metadata.schema()
        fields, ids = list(schema_to_pyarrow(own)), {field.field_id for field in own.fields}
        for field in (field for each in reversed(metadata.schemas) for field in schema_to_pyarrow(each)):
            if (number := table_schemas.id_of(field)) not in ids:
                fields.append(field.with_name(f"\0{number}").with_metadata(field.metadata | {b"dropped": b"1"}))
                ids.add(number)
        names, ahead = {}, json.loads(metadata.properties.get("schema.name-mapping.default", "[]"))
        for entry in ahead:  # the list grows on the way
            names[str(entry.get("field-id"))] = entry["names"]
            ahead += entry.get("fields") or []
        defaults = {
            number: arrow_cells.texts_of(pa.array([field.initial_default], schema_to_pyarrow(field.field_type)))[0]
            for number, field in index_by_id(own).items()
            if field.initial_default is not None
        }
        return pa.schema(fields, {"names": json.dumps(names), "defaults": json.dumps(defaults)})

    def files(self, selection: Selection, log_file: storage.Entry) -> list[DataFile]:
        metadata = self._metadata
        if not self._snapshot:
            return []
        known = metadata.current_schema_id, table_schemas.dump(self._schema), (log_file.uri, log_file.size)
        snapshot = Snapshot(self._name, self._snapshot.snapshot_id, *known)
        snapshot = selection.versions.pin(snapshot, metadata.current_snapshot_id)
        asked = conditions.bound(selection.conditions, selection.flag, self._schema, self._name)
        pushed = [predicate for each in asked if (predicate := self._predicate(each)) is not None]
        planner = _Planner(
            metadata, self._files, expressions.And(expressions.AlwaysTrue(), expressions.AlwaysTrue(), *pushed)
        )
        entries = list(itertools.chain(*planner.plan_manifest_entries(self._snapshot.manifests(self._files))))
        self._positions, self._equal = DeleteFileIndex(), collections.defaultdict(list)
        for entry in entries:
            if (file := entry.data_file).key_metadata:
                raise DataError(f"cannot read {self._name}: it needs encryption of Iceberg, for {file.file_path}")
            if file.content == DataFileContent.POSITION_DELETES:
                self._positions.add_delete_file(entry, file.partition)
            elif file.content == DataFileContent.EQUALITY_DELETES:
                is_global = metadata.specs()[file.spec_id].is_unpartitioned()
                self._equal[None if is_global else (file.spec_id, file.partition)].append(entry)
        found, decided = [], dict[Any, Any]()
        for entry in (entry for entry in entries if entry.data_file.content == DataFileContent.DATA):
            file = entry.data_file
            if (key := (file.spec_id, file.partition)) not in decided:
                decided[key] = self._decide(*key, asked)
            if decided[key]:
                table = InTable(snapshot, decided[key][0], self._deletes(entry), where=decided[key][1])
                found.append(DataFile(self._files.uri(file.file_path), file.file_size_in_bytes, table=table))
        return found

    def _predicate(self, condition: Condition) -> Any:
        """To prune by. None where we do not compare as Iceberg would: text that may be a number, and NaN."""
        kind = self._schema.field(condition.column).type
        if not conditions.is_text(kind):
            values = [each.as_py() for each in conditions.literals(condition, kind)]
        elif kind == table_schemas.UUID or not all(map(comparing.is_plain_text, values := list(condition.values))):
            return None
        if pa.types.is_floating(kind):
            return None
        make, never = getattr(expressions, _PREDICATES[condition.operator]), expressions.AlwaysFalse()
        return expressions.Or(never, *(make(condition.column, value) for value in values))

    def _decide(self, spec_id: int, partition: Any, asked: list[Condition]) -> Any:
        """The constants of a partition's files, and the conditions that those leave open. None if one fails."""
        by_id, columns = {table_schemas.id_of(field): field for field in self._schema}, {}
        for place, part in enumerate(self._metadata.specs()[spec_id].fields):
            if isinstance(part.transform, IdentityTransform) and (field := by_id.get(part.source_id)) is not None:
                value = partition[place]
                value = value and str(value) if field.type == table_schemas.UUID else value
                columns[field.name] = pa.array([value], table_schemas.shown(field.type))
        if not conditions.all_hold([each for each in asked if each.column in columns], columns, 1)[0]:
            return None
        constants = tuple((name, arrow_cells.texts_of(column)[0]) for name, column in columns.items())
        return constants, tuple(each for each in asked if each.column not in columns)

    def _deletes(self, entry: Any) -> tuple[Deletes, ...]:
        file, number, found = entry.data_file, entry.sequence_number or 0, []
        for each in self._positions.for_data_file(number, file, file.partition):
            kind = "puffin" if each.file_format == FileFormat.PUFFIN else "positions"
            found.append(Deletes(kind, self._files.uri(each.file_path), each.file_size_in_bytes, file.file_path))
        for other in (*self._equal.get(None, ()), *self._equal.get((file.spec_id, file.partition), ())):
            if (other.sequence_number or 0) > number:
                each, columns = (
                    other.data_file,
                    {table_schemas.id_of(f) for f in self._schema if not pa.types.is_nested(f.type)},
                )
                if not each.equality_ids or not columns.issuperset(each.equality_ids):
                    raise DataError(f"cannot read {self._name}: it has equality deletes by nested fields")
                found.append(
                    Deletes("equal", self._files.uri(each.file_path), each.file_size_in_bytes, tuple(each.equality_ids))
                )
        return tuple(sorted(set(found)))

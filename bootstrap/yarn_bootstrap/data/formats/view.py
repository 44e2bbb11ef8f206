"""A file's rows as its table has them: with today's columns, and without those that are deleted or not asked for."""

import uuid
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from yarn_bootstrap.data import conditions, table_schemas
from yarn_bootstrap.data.blocks import Block, Place, Unreadable, Wanted
from yarn_bootstrap.data.formats import arrow_cells, calendars, deletes, nested
from yarn_bootstrap.data.formats.avro_types import UNREAD
from yarn_bootstrap.data.formats.source import Source
from yarn_bootstrap.errors import DataError


class View:
    """Read `columns` of the file, whose schema is `stored`. `julian_zone` is set if it has the old calendar."""

    def __init__(self, source: Source, stored: pa.Schema, wanted: Wanted, julian_zone: str | None = None) -> None:
        file, names = source.file, source.columns if wanted is None else wanted
        self._file, self._table, self._wanted, self._zone = file, file.table, wanted, julian_zone
        self.has_positions = bool(file.table and any(each.kind != "equal" for each in file.table.deletes))
        if not file.table:
            self.columns = arrow_cells.needed(stored.names, names) or stored.names[:1]
            return
        self._schema = schema = table_schemas.load(file.table.snapshot.schema)
        self._constants = {name: table_schemas.scalar(text, schema.field(name)) for name, text in file.table.constants}
        self._equal = deletes.equal_to(file, schema)
        asked = [*file.table.where, *(each for some in file.table.unless for each in some)]
        visible = [field.name for field in schema if not table_schemas.is_dropped(field)]
        self._shown = arrow_cells.needed(visible, names) or visible[:1]
        used = [*self._shown, *(each.column for each in asked), *(name for names, _ in self._equal for name in names)]
        self._fields = [schema.field(name) for name in dict.fromkeys(used)]
        places = self._places(list(stored), self._fields, table_schemas.by_position(schema, stored))
        self._sources = [None if place is None else stored.names[place] for place in places]
        pairs = zip(self._fields, self._sources, strict=True)
        self.columns = [name for field, name in pairs if name and field.name not in self._constants] or stored.names[:1]
        kinds = {
            field.name: field.type
            for field in stored
            if not field.type.num_fields and not calendars.has_date(field.type)
        }
        self._as_stored = {
            name
            for field, name in zip(self._fields, self._sources, strict=True)
            if kinds.get(name) == table_schemas.shown(field.type)
        }
        self._deleted = deletes.positions(file) if self.has_positions else None

    def _places(self, stored: Sequence[pa.Field], fields: Sequence[pa.Field], by_position: bool) -> list[int | None]:
        try:
            return table_schemas.places(self._schema, stored, fields, by_position)
        except LookupError as error:
            raise DataError(f"cannot read {self._file.uri}\n  {error}") from None

    def blocks(self, batch: pa.RecordBatch, first: Place, position: int) -> Iterator[Block]:
        """`position` is that of the batch's first row in the file. Raises Unreadable."""
        if self._zone:
            pairs = zip(batch.schema.names, batch.columns, strict=True)
            batch = pa.record_batch([calendars.from_julian(*pair, self._zone) for pair in pairs], batch.schema.names)
        if not self._table:
            return arrow_cells.blocks_of(batch, self._wanted, first)
        pairs = zip(self._fields, self._sources, strict=True)
        columns = {field.name: self._column(batch, field, source) for field, source in pairs}
        shown = pa.record_batch([columns[name] for name in self._shown], self._shown)
        if (keep := self._keep(columns, batch.num_rows, position)).all():
            return arrow_cells.blocks_of(shown, self._wanted, first)
        return arrow_cells.blocks_of(shown.filter(keep), self._wanted, first, keep.nonzero()[0])

    def _keep(self, columns: dict[str, pa.Array], rows: int, position: int) -> np.ndarray:
        assert self._table
        keep = conditions.all_hold(self._table.where, columns, rows)
        for some in self._table.unless:
            keep &= ~conditions.all_hold(some, columns, rows)
        if self._deleted is not None:
            start, stop = self._deleted.searchsorted([position, position + rows])
            keep[self._deleted[start:stop] - position] = False
        for names, keys in self._equal:
            keep &= [key not in keys for key in deletes.keys_of([columns[name] for name in names])]
        return keep

    def _column(self, batch: pa.RecordBatch, field: pa.Field, source: str | None) -> pa.Array:
        if field.name in self._constants:
            return pa.repeat(self._constants[field.name], batch.num_rows)
        if source is None:
            return table_schemas.absent(self._schema, field, batch.num_rows)
        return batch[source] if source in self._as_stored else self._converted(field.name, batch[source], field.type)

    def _converted(self, name: str, array: pa.Array, kind: pa.DataType) -> pa.Array:
        array = array.storage if isinstance(array, pa.ExtensionArray) and array.type != UNREAD else array
        if not (fields := nested.fields_of(kind)):
            return array if array.type == kind else _widened(name, array, kind)
        if _shape_of(array.type) != _shape_of(kind):
            return _widened(name, array, kind)
        parts, stored = nested.children(array), nested.fields_of(array.type)
        places = self._places(stored, fields, False) if pa.types.is_struct(kind) else range(len(fields))
        converted = [
            table_schemas.absent(self._schema, field, len(array))
            if place is None
            else self._converted(f"{name}.{field.name}", parts[place], field.type)
            for field, place in zip(fields, places, strict=True)
        ]
        return nested.rebuilt(array, converted, [field.remove_metadata() for field in fields])


def _shape_of(kind: pa.DataType) -> tuple[bool, ...]:
    return pa.types.is_struct(kind), pa.types.is_map(kind), nested.is_list(kind)


def _family(kind: pa.DataType) -> str:
    types = pa.types
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        return "number"
    return (
        "date"
        if calendars.has_date(kind)
        else "text"
        if "string" in str(kind) or "binary" in str(kind)
        else str(kind.id)
    )


def _widened(name: str, array: pa.Array, kind: pa.DataType) -> pa.Array:
    """To the table's type, if that changes no value. A timestamp may lose its nanoseconds, as in Spark."""
    stored, types = array.type, pa.types
    if array.null_count == len(array) and stored != UNREAD:
        return pa.nulls(len(array), table_schemas.shown(kind))
    if kind == table_schemas.UUID and stored == pa.binary(16):
        return pa.array([each and str(uuid.UUID(bytes=each)) for each in array.to_pylist()], pa.string())
    problem = f"Column {name!r} is stored as {stored}, and its table has it as {kind}"
    try:
        if types.is_dictionary(stored):
            return _widened(name, array.dictionary_decode(), kind)
        if types.is_timestamp(stored) and types.is_timestamp(kind):
            nanoseconds = array.view(pa.int64()).fill_null(0).to_numpy() if stored.unit == "ns" else None
            if nanoseconds is not None:
                return pa.array(nanoseconds // 1000, pa.int64(), np.asarray(array.is_null())).view(kind)
        elif types.is_nested(stored) or types.is_nested(kind) or _family(stored) != _family(kind):
            raise Unreadable(f"{problem}.")
        converted = array.cast(table_schemas.shown(kind))
        may_round = types.is_floating(kind) != types.is_floating(stored) or (stored, kind) == (
            pa.float64(),
            pa.float32(),
        )
        if (may_round or types.is_date(kind)) and repr(converted.cast(stored).to_pylist()) != repr(array.to_pylist()):
            raise Unreadable(f"{problem}, which would change its values.")
        return converted
    except pa.ArrowException as error:
        raise Unreadable(f"{problem} ({error}).") from error

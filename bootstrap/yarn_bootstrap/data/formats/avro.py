"""Reads Avro container files. A split owns the blocks that start in it, each after a sync marker."""

import functools
import io
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import fastavro
import pyarrow as pa
from fastavro.read import HEADER_SCHEMA

from yarn_bootstrap.data.blocks import (
    MAX_RECORD_BYTES,
    Block,
    Damage,
    Place,
    ReadOptions,
    Unreadable,
    Wanted,
    block_bytes,
)
from yarn_bootstrap.data.files import Split, even_splits
from yarn_bootstrap.data.formats import avro_types, calendars
from yarn_bootstrap.data.formats.compression import CUT_OFF
from yarn_bootstrap.data.formats.source import Source
from yarn_bootstrap.data.formats.view import View

SYNC_BYTES = 16
_FAULTS = (ValueError, LookupError, TypeError, EOFError, OSError, ArithmeticError, MemoryError, RecursionError)


def cut(source: Source, target: int, searched: int | None) -> list[Split]:
    return even_splits(source.size, source.size // target)


def scanner(options: ReadOptions, wanted: Wanted) -> Callable[[Source, Split], Iterator[Block | Damage]]:
    return functools.partial(_blocks, wanted=wanted)


class _Header:
    def __init__(self, source: Source) -> None:
        source.seek(0)
        try:
            found: Any = fastavro.schemaless_reader(source.stream, HEADER_SCHEMA)
            self.size, self.sync, self.metadata = source.tell(), found["sync"], found["meta"]
            schema, self.arrow = avro_types.translate(json.loads(self.metadata["avro.schema"]))
            found["meta"] = self.metadata | {"avro.schema": json.dumps(schema).encode()}
            fastavro.schemaless_writer(plain := io.BytesIO(), HEADER_SCHEMA, found)
            self.plain = plain.getvalue()  # with times as numbers
            fastavro.reader(io.BytesIO(self.plain))
        except (*_FAULTS, fastavro.schema.SchemaParseException) as error:
            raise Unreadable(f"The Avro header cannot be read ({source.blame(error) or 'it ends early'}).") from error


def _stretches(source: Source, header: _Header, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Each block with its offset, and the marker that ends it. The last lacks that if the file is cut off."""
    offset = max(start, header.size) - SYNC_BYTES
    data, is_inside = bytearray(), False
    for piece in source.pieces(offset):
        searched = max(0, len(data) - SYNC_BYTES)
        data += piece
        while (found := data.find(header.sync, searched)) >= 0:
            if is_inside:
                yield offset, bytes(data[: found + SYNC_BYTES])
            del data[: found + SYNC_BYTES]
            offset, is_inside, searched = offset + found + SYNC_BYTES, True, 0
            if offset >= end:
                return
        if not is_inside and offset + len(data) >= end + SYNC_BYTES:
            return
        if len(data) > MAX_RECORD_BYTES:
            break
    if is_inside and data:
        yield offset, bytes(data[-SYNC_BYTES:])


def _records(header: _Header, blocks: list[bytes]) -> list[Any]:
    if not blocks[-1].endswith(header.sync):
        raise Unreadable(f"The Avro block has no end within {MAX_RECORD_BYTES:,} bytes. {CUT_OFF}")
    try:
        return list(fastavro.reader(io.BytesIO(b"".join([header.plain, *blocks]))))
    except Exception as error:  # each codec has errors of its own, and no file is read here
        raise Unreadable(f"The Avro block cannot be read ({type(error).__name__}: {error!s:.200}).") from error


def _blocks(source: Source, split: Split, wanted: Wanted) -> Iterator[Block | Damage]:
    header = _Header(source)
    zone = calendars.julian_zone({key.encode(): value for key, value in header.metadata.items()})
    view = View(source, header.arrow, wanted, zone)
    start, end, before = split.start, split.end, 0
    if view.has_positions:  # which only a reader from the start can count
        start, end = (0, 0) if start else (0, source.size)
    note = f" or so, counting records from byte {start:,}" if start else " or so"
    kind = pa.struct([field for field in header.arrow if field.name in view.columns])
    stretches = _stretches(source, header, start, end) if end else ()
    for _, group in itertools.groupby(stretches, lambda stretch: 4 * stretch[0] // block_bytes(len(kind))):
        ahead = [list(group)]
        while ahead:
            offsets, blocks = zip(*(some := ahead.pop()), strict=True)
            place = Place(before + 1, offsets[0], note=note)
            try:
                records = _records(header, list(blocks))
                found = list(view.blocks(avro_types.batch_of(records, kind), place, before))
            except Unreadable as error:
                if some[1:]:
                    ahead += [[each] for each in reversed(some)]
                    continue
                yield Damage(place, str(error), estimate=_claimed_records(blocks[0]))
                if view.has_positions:
                    return
            else:
                yield from found
                before += len(records)


def _claimed_records(block: bytes) -> int:
    try:
        count: Any = fastavro.schemaless_reader(io.BytesIO(block), "long")
    except _FAULTS:
        return 0
    return count if 0 < count <= 1000 * len(block) else 0

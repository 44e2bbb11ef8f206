"""Reads CSV and Hive text."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from yarn_bootstrap.data.blocks import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    Block,
    Damage,
    Decoded,
    Place,
    ReadOptions,
    Unreadable,
    Wanted,
)
from yarn_bootstrap.data.features import BYTES
from yarn_bootstrap.data.source import Source
from yarn_bootstrap.data.text_layout import Layout, find_layout
from yarn_bootstrap.data.text_rows import HIVE_DELIMITER, SEPARATOR, Line, Row, read_lines, read_rows
from yarn_bootstrap.data.text_values import Texts

HEAD_LINES = 200
HIVE_ITEM_SEPARATOR = "\x02"


def blocks(source: Source, wanted: Wanted, options: ReadOptions) -> Iterator[Block | Damage]:
    damage: list[Damage] = []
    lines = _until_damage(source, read_lines(source, options.encoding), damage)
    head: list[Line] = []
    for line in lines:
        head.append(line)
        if len(head) >= HEAD_LINES or (line.offset >= BLOCK_BYTES and len(head) >= 3):
            break
    records = 0
    if layout := find_layout(source.file.uri, head, wanted, options):
        data = itertools.dropwhile(lambda line: line.number < layout.first_line, itertools.chain(head, lines))
        # A header comes again where part files were joined.
        for rows in _batches(row for row in read_rows(data, layout.delimiter) if row.joined != layout.header):
            decode = functools.partial(_decode, rows, layout, wanted, options)
            yield Block(len(rows), decode, functools.partial(_place, rows, records, source.note))
            records += len(rows)
    yield from damage


def _until_damage(source: Source, lines: Iterator[Line], damage: list[Damage]) -> Iterator[Line]:
    line = Line(0, 0, "")
    try:
        for line in lines:
            yield line
    except Unreadable as error:
        place = Place(None, line.offset + len(line.text.encode(errors="replace")), line.number + 1, source.note)
        damage.append(Damage(place, source.blame(error)))


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    for row in rows:
        batch.append(row)
        if len(batch) == BLOCK_ROWS or row.offset - batch[0].offset + len(row.joined) >= BLOCK_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch


def _place(rows: list[Row], before: int, note: str, index: int) -> Place:
    return Place(before + index + 1, rows[index].offset, rows[index].line, note)


def _evened(row: Row, layout: Layout) -> tuple[str, str]:
    """The row with one cell for each column, and what is wrong with it. Empty cells at its end do not count."""
    width, extra = len(layout.names), row.width - len(layout.names)
    if row.problem or not extra:
        return (SEPARATOR * (width - 1), row.problem) if row.problem else (row.joined, "")
    if extra > 0 and row.joined.endswith(SEPARATOR * extra):
        return row.joined[:-extra], ""
    if extra < 0 and not any(layout.names[extra:]):
        return row.joined + SEPARATOR * -extra, ""
    found = f"{row.width:,} value{'s' if row.width > 1 else ''}"
    return SEPARATOR * (width - 1), f"The row has {found}, not {width:,}, when cut at {layout.delimiter!r}."


def _decode(rows: list[Row], layout: Layout, wanted: Wanted, options: ReadOptions) -> Decoded:
    joined, problems = zip(*(_evened(row, layout) for row in rows), strict=True)
    decoded = Decoded({}, {index: problem for index, problem in enumerate(problems) if problem})
    flat = pc.split_pattern(pa.array(joined, pa.large_string()), SEPARATOR).flatten()
    width, lengths = len(layout.names), None
    if layout.delimiter == HIVE_DELIMITER and any(HIVE_ITEM_SEPARATOR in text for text in joined):
        lists = pc.split_pattern(flat, HIVE_ITEM_SEPARATOR)
        flat, lengths = lists.flatten(), np.asarray(pc.list_value_length(lists), np.int64)
    encoded = flat.dictionary_encode()
    texts, codes = Texts(encoded.dictionary, layout.decimal), np.asarray(encoded.indices)
    if lengths is None:
        columns = list(np.ascontiguousarray(codes.reshape(-1, width).T))
    else:
        owners = np.repeat(np.arange(len(lengths)) % width, lengths)
        columns = np.split(codes[np.argsort(owners, kind="stable")], np.cumsum(np.bincount(owners))[:-1])
    for index, (name, column) in enumerate(zip(layout.names, columns, strict=True)):
        counts = None if lengths is None else lengths[index::width]
        if not name:
            stray = texts.cells(name, column, counts, BYTES, {})
            for row, _ in stray.rows_of(stray.values != b""):
                decoded.bad.setdefault(row, f"Column {index + 1:,} has a value here, and no name in the header.")
        elif wanted is None or name in wanted:
            dtype = wanted[name].dtype if wanted else BYTES if name in options.text_columns else texts.infer(column)
            decoded.cells[name] = texts.cells(name, column, counts, dtype, decoded.bad)
    return decoded

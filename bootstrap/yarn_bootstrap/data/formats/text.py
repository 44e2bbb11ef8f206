"""Reads CSV and Hive text."""

import functools
from collections.abc import Callable, Iterator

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
    block_bytes,
    spellings,
)
from yarn_bootstrap.data.features import BYTES
from yarn_bootstrap.data.files import Split, even_splits
from yarn_bootstrap.data.formats.source import Source
from yarn_bootstrap.data.formats.text_layout import Layout, find_layout
from yarn_bootstrap.data.formats.text_rows import HIVE_DELIMITER, SEPARATOR, Line, Row, read_lines, read_rows
from yarn_bootstrap.data.formats.text_values import Texts

HEAD_LINES = 200
HIVE_ITEM_SEPARATOR = "\x02"


def cut(source: Source, target: int, searched: int | None) -> list[Split]:
    """At line ends that follow an even number of quotes, and so are inside no quoted value."""
    if searched:
        return even_splits(source.size, source.size // searched) if source.is_hive_text else []
    splits, start, first = [], 0, 0
    offset = lines = quotes = 0
    for piece in source.pieces():
        if b"\0" in piece:
            return []  # UTF-16, where a line end is not a byte
        at = 0
        while stop := piece.find(b"\n", max(at, start + target - offset)) + 1:
            lines, quotes, at = lines + piece.count(b"\n", at, stop), quotes + piece.count(b'"', at, stop), stop
            if (quotes % 2 == 0 or source.is_hive_text) and offset + stop < source.size:
                splits.append(Split(0, start, offset + stop, first))
                start, first = offset + stop, lines
        lines, quotes, offset = lines + piece.count(b"\n", at), quotes + piece.count(b'"', at), offset + len(piece)
    return [*splits, Split(0, start, source.size, first)]


def scanner(options: ReadOptions, wanted: Wanted) -> Callable[[Source, Split], Iterator[Block | Damage]]:
    return functools.partial(_blocks, wanted=wanted, options=options, layouts={})


def _blocks(
    source: Source, split: Split, wanted: Wanted, options: ReadOptions, layouts: dict[str, Layout | None]
) -> Iterator[Block | Damage]:
    """`layouts` remembers those of files that have several splits."""
    start, end, uri = split.start, split.end, source.file.uri
    if split.first is None and not source.codec:
        if source.is_hive_text:
            start, end = line_start(source, start), line_start(source, end)
        elif start:
            return
        else:
            end = source.size
    damage: list[Damage] = []
    layout = layouts.get(uri) or find_layout(uri, _head(source, options), wanted, options)
    if start:
        layouts[uri] = layout
    lines = _lines(source, options, Split(split.file, start, end, split.first), damage)
    if layout is None:  # the head is blank or damaged
        if any(line.text.strip(' \t\r\n\x1a,;|"') for line in lines if line.number > 1):
            raise Unreadable("It starts with nothing but empty lines, so its columns are not known.")
    else:
        rows = read_rows(lines, layout.delimiter)
        records, numbered = 0, split.first is not None or not start
        # A header comes again where part files were joined.
        rows = (row for row in rows if row.offset >= layout.start and row.joined != layout.header)
        for batch in _batches(rows, block_bytes(len(layout.names))):
            place = functools.partial(_place, batch, None if start else records, numbered, source.note)
            yield Block(len(batch), functools.partial(_decode, batch, layout, wanted, options), place)
            records += len(batch)
    yield from damage


def line_start(source: Source, offset: int) -> int:
    """Where the first line starts that does not start before `offset`."""
    for piece in source.pieces(offset - 1) if offset else ():
        if (found := piece.find(b"\n")) >= 0:
            return offset + found
        offset += len(piece)
    return min(offset, source.size)


def _head(source: Source, options: ReadOptions) -> list[Line]:
    head: list[Line] = []
    for line in _lines(source, options, Split(0, 0, source.size), []):
        head.append(line)
        if len(head) >= HEAD_LINES or (line.offset >= BLOCK_BYTES and len(head) >= 3):
            break
    return head


def _lines(source: Source, options: ReadOptions, split: Split, damage: list[Damage]) -> Iterator[Line]:
    """The lines up to any damage, which is added to the list."""
    line = Line(split.first or 0, split.start, "")
    try:
        for line in read_lines(source, options.encoding, split.start, split.end, split.first or 0):
            yield line
    except Unreadable as error:
        number = None if split.start and split.first is None else line.number + 1
        place = Place(None, line.offset + len(line.text.encode(errors="replace")), number, source.note)
        cause = source.blame(error)
        damage.append(Damage(place, cause, estimate=source.records_after(line.number, place.offset, cause)))


def _batches(rows: Iterator[Row], size: int) -> Iterator[list[Row]]:
    batch: list[Row] = []
    for row in rows:
        batch.append(row)
        if len(batch) == BLOCK_ROWS or row.offset - batch[0].offset + len(row.joined) >= size:
            yield batch
            batch = []
    if batch:
        yield batch


def _place(rows: list[Row], before: int | None, numbered: bool, note: str, index: int) -> Place:
    record = None if before is None else before + index + 1
    return Place(record, rows[index].offset, rows[index].line if numbered else None, note)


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
    texts, codes = Texts(encoded.dictionary, layout.decimal, layout.padded), np.asarray(encoded.indices)
    if lengths is None:
        columns = list(np.ascontiguousarray(codes.reshape(-1, width).T))
    else:
        owners = np.repeat(np.arange(len(lengths)) % width, lengths)
        columns = np.split(codes[np.argsort(owners, kind="stable")], np.cumsum(np.bincount(owners))[:-1])
    known = spellings(set(layout.names), wanted or ())
    for index, (name, column) in enumerate(zip((known.get(n, n) for n in layout.names), columns, strict=True)):
        counts = None if lengths is None else lengths[index::width]
        if not name:
            stray = texts.cells(name, column, counts, BYTES, {})
            for row, _ in stray.rows_of(stray.values != b""):
                decoded.bad.setdefault(row, f"Column {index + 1:,} has a value here, and no name in the header.")
        elif wanted is None or name in wanted:
            dtype = wanted[name].dtype if wanted else BYTES if name in options.text_columns else texts.infer(column)
            decoded.cells[name] = texts.cells(name, column, counts, dtype, decoded.bad)
    return decoded

"""Works out a text file's delimiter, header and decimal mark from its first lines, or says what is ambiguous."""

import collections
import logging
import re
from dataclasses import dataclass

from yarn_bootstrap.data.blocks import ReadOptions, Unreadable, Wanted
from yarn_bootstrap.data.formats.text_rows import HIVE_DELIMITER, Line, Row, read_rows
from yarn_bootstrap.data.formats.text_values import DRESSED_NUMBER, FALSE, NULLS, NUMBER, TRUE

_VALUE = re.compile(f"{NUMBER}|{DRESSED_NUMBER}|{TRUE}|{FALSE}")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_FRACTION = {
    ",": re.compile(r"[+-]?[0-9.]*,[0-9]+([eE][+-]?[0-9]+)?"),
    ".": re.compile(r"[+-]?[0-9,]*\.[0-9]+([eE][+-]?[0-9]+)?"),
}
_COMPARED_ROWS = 20


@dataclass(frozen=True)
class Layout:
    delimiter: str
    start: int  # rows before this byte are not data
    header: str | None  # joined as a Row is
    names: list[str]  # empty for a column that has neither a name nor values
    decimal: str | None  # None is a point, with no marks between thousands
    padded: bool  # a space follows each delimiter


def find_layout(uri: str, head: list[Line], wanted: Wanted, options: ReadOptions) -> Layout | None:
    """None if there are only blank lines. Raises Unreadable if the file could mean two things."""
    stated = re.fullmatch(r'"?sep=([^"])"?\s*', head[0].text) if head else None  # Excel's
    head = head[1:] if stated else head
    delimiter = options.delimiter or (stated[1] if stated else _delimiter(head))
    rows = list(read_rows(iter(head), delimiter))
    if not rows:
        return None
    header = None
    if options.header or (options.header is None and delimiter != HIVE_DELIMITER):
        if titles := _title_rows(rows):
            logging.warning("%s: what is above line %d is taken for a title", uri, rows[titles].line)
            rows = rows[titles:]
        if options.header or _is_header(uri, rows, wanted, options):
            header, rows = rows[0], rows[1:]
    if header and header.problem:
        raise Unreadable(f"The header in line {header.line:,} cannot be read. {header.problem}")
    start = header.offset + 1 if header else rows[0].offset
    names = _names(header, rows, options)
    decimal = options.decimal or _decimal(delimiter, rows)
    top = next(line.text for line in head if line.number == (header or rows[0]).line)
    padded = delimiter != HIVE_DELIMITER and top.count(delimiter) == top.count(delimiter + " ") > 0
    return Layout(delimiter, start, header.joined if header else None, names, decimal, padded)


def _delimiter(head: list[Line]) -> str:
    if head and HIVE_DELIMITER in head[0].text:
        return HIVE_DELIMITER
    head, agreeing = head[: 2 * _COMPARED_ROWS], {}
    for delimiter in ",;\t|":
        widths = collections.Counter(row.width for row in read_rows(iter(head), delimiter) if not row.problem)
        single = widths.pop(1, 0)
        first = next(read_rows(iter(head), delimiter), None)
        if widths and first and (first.width > 1 or max(widths.values()) >= single):
            agreeing[delimiter] = max(widths.values())
    best = [delimiter for delimiter, count in agreeing.items() if count == max(agreeing.values())]
    if best == [",", ";"] and not any(re.search(r"(?<![0-9]),|,(?![0-9])", line.text) for line in head):
        return ";"  # the commas are decimal marks
    if len(best) > 1:
        raise Unreadable(f"The delimiter could be {' or '.join(map(repr, best))}. Give the `delimiter` option.")
    spaced = head and all(re.fullmatch(f"({NUMBER})( ({NUMBER}))+", line.text.rstrip()) for line in head[-2:])
    return best[0] if best else " " if spaced else ","


def _is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell))


def _over_values(rows: list[Row]) -> list[str]:
    """The first row's cells in those columns that hold numbers further down."""
    first = rows[0].cells
    columns = zip(*(row.cells for row in rows[1:_COMPARED_ROWS] if row.width >= len(first)), strict=False)
    filled = ([cell for cell in column if cell not in NULLS] for column in columns)
    return [top for top, cells in zip(first, filled, strict=False) if 2 * sum(map(_is_value, cells)) > len(cells)]


def _title_rows(rows: list[Row]) -> int:
    """How many rows come before the header. A title is narrower than the table, or has one cell filled."""
    width = collections.Counter(row.width for row in reversed(rows)).most_common(1)[0][0]
    for index, row in enumerate(rows[:_COMPARED_ROWS]):
        cells = row.cells
        if row.width >= width and (width == 1 or any(cells[1:])) and not cells[0].startswith("# "):
            if not index or any(map(_is_value, cells)):
                return 0
            titles_are_single = not any(cell for title in rows[:index] for cell in title.cells[1:])
            return index if titles_are_single or set(_over_values(rows[index:])) - NULLS else 0
    return 0


def _is_header(uri: str, rows: list[Row], wanted: Wanted, options: ReadOptions) -> bool:
    cells = rows[0].cells
    if options.column_names:
        return tuple(cells) == options.column_names
    tops = [cell for cell in _over_values(rows) if cell not in NULLS] or [c for c in cells if _is_value(c)]
    numbers = [cell for cell in tops if _is_value(cell)]
    counting = len(numbers) > 1 and all(map(str.isdecimal, numbers)) and len(numbers[0]) < 10
    counting = counting and numbers == [str(int(numbers[0]) + step) for step in range(len(numbers))]
    if tops and len(numbers) == len(tops):
        return counting and numbers[0] == "0" and len(numbers) > 10  # pandas numbers the columns that have no names
    if numbers and not counting:
        word = next(cell for cell in tops if not _is_value(cell))
        raise Unreadable(
            f"Line {rows[0].line:,} could be a header or a record: it has both {word!r:.40} and {numbers[0]!r:.40} "
            "above numbers. Give the `header` option."
        )
    if tops or not rows[1:] or (wanted and not set(map(str.lower, wanted)).isdisjoint(map(str.lower, cells))):
        return True
    if any(top and top == cell for row in rows[1:] for top, cell in zip(cells, row.cells, strict=False)):
        return False  # a name would not be among its column's values
    if wanted is None:
        logging.warning("%s has only text, and its first row is taken for a header. See the `header` option.", uri)
    return True


def _names(header: Row | None, rows: list[Row], options: ReadOptions) -> list[str]:
    width = header.width if header else collections.Counter(row.width for row in rows).most_common(1)[0][0]
    if options.column_names and len(options.column_names) != width:
        raise Unreadable(f"It has {width:,} columns, and {len(options.column_names):,} column names were given.")
    names = list(options.column_names) or (header.cells if header else [f"_c{index}" for index in range(width)])
    if "" in names:
        filled = {index for row in rows for index, cell in enumerate(row.cells) if cell}
        names = [name or (f"_c{index}" if index in filled else "") for index, name in enumerate(names)]
    if twice := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise Unreadable(f"Two columns are called {twice[0]!r}. Rename one, or give the `column_names` option.")
    return names


def _decimal(delimiter: str, rows: list[Row]) -> str | None:
    """Semicolons come from places that write 1,5 and 1.000. Anywhere else a comma in a number is asked about."""
    if delimiter != ";":
        return None
    cells = {cell: row.line for row in reversed(rows) for cell in row.cells if "." in cell or "," in cell}
    unclear = [cell for cell in cells if _GROUPED.fullmatch(cell)]
    clear = cells.keys() - set(unclear)
    marks = [mark for mark, form in _FRACTION.items() if any(form.fullmatch(c) and _is_value(c) for c in clear)]
    if len(marks) != 1 and unclear:
        raise Unreadable(
            f"In line {cells[unclear[-1]]:,}, {unclear[-1]!r} could be a fraction or thousands. "
            "Give the `decimal` option."
        )
    return marks[0] if len(marks) == 1 else None

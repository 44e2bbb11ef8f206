"""Cuts CSV and Hive text into rows, and keeps the line and byte at which each starts."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from yarn_bootstrap.data.blocks import Unreadable
from yarn_bootstrap.data.formats.source import Content, Source

HIVE_DELIMITER = "\x01"
SEPARATOR = "\0"
MAX_ROW_CHARACTERS = 16 << 20

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


class Line(NamedTuple):
    number: int
    offset: int
    text: str


class Row(NamedTuple):
    line: int
    offset: int
    joined: str  # its cells, with SEPARATOR between them
    problem: str = ""

    @property
    def cells(self) -> list[str]:
        return [cell.strip() for cell in self.joined.split(SEPARATOR)]

    @property
    def width(self) -> int:
        return self.joined.count(SEPARATOR) + 1


def read_lines(source: Source, encoding: str | None, start: int, end: int, before: int) -> Iterator[Line]:
    """The lines of a byte range, which has `before` lines before it."""
    content = io.BufferedReader(Content(source.pieces(start, end)))
    marks = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
    mark = next((mark for mark in marks if not start and content.peek(3).startswith(mark)), b"")
    encoding, offset = marks.get(mark, encoding or "utf-8"), start + len(content.read(len(mark)))
    text = io.TextIOWrapper(content, encoding, errors="surrogateescape", newline="")
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), before + 1):
            if len(line) == MAX_ROW_CHARACTERS:
                raise Unreadable(f"A line is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")
            yield Line(number, offset, line)
            offset += len(line.encode(encoding, "surrogateescape"))
    except UnicodeError as error:
        raise Unreadable(f"The text is not valid {encoding} ({error}).") from error


def read_rows(lines: Iterator[Line], delimiter: str) -> Iterator[Row]:
    """The rows that are not blank. Hive text has no quoting, and no blank rows."""
    hive = delimiter == HIVE_DELIMITER
    cell = rf'(?:"(?:[^"\\]|\\.)*+"|[^"{re.escape(delimiter)}]*+)'
    spark_row = re.compile(f"{cell}(?:{re.escape(delimiter)}{cell})*+")
    for line in lines:
        text, problem = line.text.rstrip("\r\n"), ""
        if SEPARATOR in text:
            joined, problem = "", "The line holds a zero byte, which is not text."
        elif hive or '"' not in text:
            joined = text.replace(delimiter, SEPARATOR)
        else:
            # Spark writes a quote inside quotes as \", where everything else writes "".
            escape = "\\" if '\\"' in text and spark_row.fullmatch(text) else None
            joined, problem = _unquote(line, lines, delimiter, escape)
        if not joined.isascii() and re.search("[\udc80-\udcff]", joined):
            joined = joined.encode(errors="replace").decode()
            problem = "The line is not valid in the encoding assumed. Save it as UTF-8, or give the `encoding` option."
        if hive or problem or joined.strip(" \t\x1a\0"):
            yield Row(line.number, line.offset, joined, problem)


def _unquote(first: Line, more: Iterator[Line], delimiter: str, escape: str | None) -> tuple[str, str]:
    taken, padded = 0, delimiter != " " and f'{delimiter} "' in first.text

    def texts() -> Iterator[str]:
        nonlocal taken
        size = 0
        for line in itertools.chain([first], more):
            taken, size = taken + 1, size + len(line.text)
            if size > MAX_ROW_CHARACTERS or SEPARATOR in line.text:
                return
            yield line.text.replace("\r\n", "\n")

    try:
        rows = csv.reader(texts(), delimiter=delimiter, escapechar=escape, skipinitialspace=padded, strict=True)
        return SEPARATOR.join(next(rows)), ""
    except csv.Error:
        lines = f" in this line and the {taken - 1:,} after it" if taken > 1 else ""
        return "", f"A quoted value is not closed, or text follows its closing quote{lines}."

"""Gives types to the cells of CSV and Hive text. Each distinct text in a block is looked at once, by pyarrow."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from yarn_bootstrap.data.blocks import MISSING, Cells
from yarn_bootstrap.data.features import BYTES

HIVE_NULL = "\\N"
NULLS = frozenset({"", HIVE_NULL, "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "NaN", "nan"})
TRUE, FALSE = "true|True|TRUE", "false|False|FALSE"
NUMBER = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|inf|Inf|Infinity)"
_DIGITS = "(?:[0-9]{1,3}(?:[,. '\u2019\u00a0\u202f][0-9]{3})+|[0-9]+)(?:[.,][0-9]+)?(?:[eE][+-]?[0-9]+)?"
DRESSED_NUMBER = f"[-+(\u2212']?[$€£¥]?[ \u00a0]?-?{_DIGITS}[ \u00a0]?[%$€£¥]?[-)]?"  # as a spreadsheet shows it

# What a text can be. A CODE has leading zeros, or more digits than int64 holds.
NULL, WHOLE, FRACTION, CODE, BOOLEAN, DRESSED, WORD = range(7)


class Texts:
    """The distinct texts of a block, each with what it is as a number."""

    def __init__(self, texts: pa.Array, decimal: str | None, padded: bool) -> None:
        texts = pc.utf8_ltrim(texts, " ") if padded else texts
        self.as_bytes = texts.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
        self._hive_null = np.asarray(pc.equal(texts, HIVE_NULL))
        trimmed = pc.utf8_trim_whitespace(texts)
        plain = _plain_numbers(trimmed, decimal)
        number, true = _matches(plain, NUMBER), _matches(trimmed, TRUE)
        self.floats, self.ints = true.astype(np.float64), true.astype(np.int64)
        self.floats[number] = np.asarray(plain.filter(number).cast(pa.float64()))
        self.integral = (np.abs(self.floats) < 2**53) & (self.floats == np.rint(self.floats))
        self.ints[self.integral] = self.floats[self.integral]
        whole = _matches(plain, "[+-]?[0-9]+")
        for index in np.flatnonzero(whole & ~self.integral & (np.abs(self.floats) <= 2.0**63)).tolist():
            if -(2**63) <= (value := int(Decimal(plain[index].as_py()))) < 2**63:
                self.ints[index], self.integral[index] = value, True
        self.kinds = np.where(number, FRACTION, WORD).astype(np.int8)
        self.kinds[np.flatnonzero(~number)[_matches(trimmed.filter(~number), DRESSED_NUMBER)]] = DRESSED
        self.kinds[whole] = WHOLE
        self.kinds[whole & (~self.integral | _matches(plain, "0[0-9]+"))] = CODE
        self.kinds[true | _matches(trimmed, FALSE)] = BOOLEAN
        self.kinds[np.asarray(pc.is_in(trimmed, pa.array(NULLS, trimmed.type)))] = NULL

    def infer(self, codes: np.ndarray) -> np.dtype:
        """A column's type. Where most values are numbers it is a number, so that a slip is reported, not hidden."""
        found = np.bincount(self.kinds[codes], minlength=WORD + 1)
        numbers = found[WHOLE] + found[FRACTION] + found[DRESSED]
        if found[BOOLEAN] > numbers + found[WORD] + found[CODE] and not numbers:
            return np.dtype(bool)
        if (found[CODE] and not found[FRACTION]) or numbers < found[WORD] + found[BOOLEAN]:
            return BYTES
        return np.dtype(np.float64 if found[FRACTION] else np.int64)

    def cells(
        self, name: str, codes: np.ndarray, lengths: np.ndarray | None, dtype: np.dtype, bad: dict[int, str]
    ) -> Cells:
        """A column, from each value's index among the texts. `lengths` is given if its cells are lists."""
        kinds = self.kinds[codes]
        null = self._hive_null[codes] if dtype == BYTES else kinds == NULL
        table = self.as_bytes if dtype == BYTES else self.floats if dtype.kind == "f" else self.ints
        cells = Cells(table[codes], np.ones(len(codes), np.int64) if lengths is None else lengths, guessed=True)
        if dtype != BYTES:
            wrong = kinds >= DRESSED if dtype.kind == "f" else (kinds >= DRESSED) | ~self.integral[codes]
            for row, text in Cells(self.as_bytes[codes], cells.counts).rows_of(wrong) if wrong.any() else ():
                bad.setdefault(row, _complaint(name, text, dtype))
        if null.any():
            absent = (cells.counts == 1) & null[cells.bounds()[:-1]]
            kept = ~np.repeat(absent, cells.counts)
            cells.values, cells.nulls = cells.values[kept], null[kept] if null[kept].any() else None
            cells.counts = np.where(absent, MISSING, cells.counts)
        if dtype.kind == "b" and (cells.values >> 1 == 0).all():
            cells.values = cells.values.astype(bool)
        return cells


def _complaint(name: str, text: bytes, dtype: np.dtype) -> str:
    shown, kind = text.decode()[:40], {"b": "true or false", "f": "a plain number"}.get(dtype.kind, "a plain integer")
    return (
        f"Column {name!r} holds {shown!r}, which is not {kind}. Correct it, declare another type, "
        "give the `decimal` option, or name the column in the `text_columns` option."
    )


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


def _plain_numbers(texts: pa.Array, decimal: str | None) -> pa.Array:
    """With the decimal mark known, take out the marks between thousands and make the decimal mark a point."""
    if decimal is None:
        return texts
    marks = f"[{'.' if decimal == ',' else ','} '\u2019\u00a0\u202f]"
    grouped = _matches(texts, f"[+-]?[1-9][0-9]{{0,2}}({marks}[0-9]{{3}})+([{decimal}][0-9]*)?")
    texts = pc.if_else(grouped, pc.replace_substring_regex(texts, marks, ""), texts)
    return pc.replace_substring(pc.replace_substring(texts, ".", "?"), ",", ".") if decimal == "," else texts

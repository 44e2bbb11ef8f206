"""The conditions of `--where` on the typed columns of a table."""

import datetime
import decimal
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from yarn_bootstrap.data import comparing, table_schemas
from yarn_bootstrap.data.comparing import BadCondition
from yarn_bootstrap.data.files import Condition
from yarn_bootstrap.names import names_of, nearest

_COMPARISONS = {"=": "equal", "==": "equal", "!=": "not_equal", "<>": "not_equal"}
_COMPARISONS |= {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}


def bound(asked: Sequence[Condition], flag: str, schema: pa.Schema, table: str) -> list[Condition]:
    """With the table's own spelling of each column. Raises BadCondition if one does not fit."""
    found = []
    for condition in asked:
        if (field := table_schemas.named(schema, condition.column)) is None:
            names = [each.name for each in schema if not table_schemas.is_dropped(each)]
            raise BadCondition(
                f"{flag} names {condition.column}, which is no column of {table}: it has {names_of(names)}."
                + nearest(condition.column, names)
            )
        found.append(condition._replace(column=field.name))
        if not is_text(field.type):
            literals(found[-1], field.type, flag)
    return found


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or kind == table_schemas.UUID


@functools.lru_cache(256)
def literals(condition: Condition, kind: pa.DataType, flag: str = "--where") -> list[pa.Scalar]:
    found = []
    for text in condition.values:
        try:
            found.append(pa.scalar(_value(text, kind), kind))
        except (pa.ArrowException, ArithmeticError, LookupError, TypeError, ValueError):
            raise BadCondition(f"{flag} cannot compare {condition.column}, of type {kind}, with {text!r}") from None
    return found


def _value(text: str, kind: pa.DataType) -> Any:
    types = pa.types
    if types.is_date(kind) or types.is_timestamp(kind):
        if not (moment := comparing.moment(text)) or (types.is_date(kind) and moment.time() != datetime.time()):
            raise ValueError(text)
        return moment.date() if types.is_date(kind) else moment
    if types.is_boolean(kind):
        return {"true": True, "false": False}[text.lower()]
    return float(text) if types.is_floating(kind) else int(text) if types.is_integer(kind) else decimal.Decimal(text)


def holds(condition: Condition, column: pa.Array) -> np.ndarray:
    """For each row. As in SQL a null meets no condition, and as in Spark NaN is greater than any number."""
    if is_text(column.type):
        encoded = column.dictionary_encode()
        answers = pa.array([comparing.holds(condition, text) for text in encoded.dictionary.to_pylist()], pa.bool_())
        return np.asarray(answers.take(encoded.indices).fill_null(False))
    compare = getattr(pc, _COMPARISONS[condition.operator])
    found = functools.reduce(pc.or_, (compare(column, each) for each in literals(condition, column.type)))
    if pa.types.is_floating(column.type) and condition.operator in (">", ">="):
        found = pc.or_(found, pc.is_nan(column))
    return np.asarray(found.fill_null(False))


def all_hold(some: Sequence[Condition], columns: Mapping[str, pa.Array], rows: int) -> np.ndarray:
    found = np.ones(rows, bool)
    for condition in some:
        found &= holds(condition, columns[condition.column])
    return found


def may_hold(condition: Condition, least: pa.Array, most: pa.Array) -> np.ndarray:
    """For each file, by its least and its greatest value, either of which may be unknown."""
    found = np.zeros(len(least), bool)
    for value in literals(condition, least.type):
        low, high = pc.less_equal(least, value).fill_null(True), pc.greater_equal(most, value).fill_null(True)
        sides = {"=": [low, high], "<": [low], ">": [high]}.get(condition.operator[0], [])
        found |= np.all(list(map(np.asarray, sides)), 0) if sides and condition.operator != "<>" else True
    return found

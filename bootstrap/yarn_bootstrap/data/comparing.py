"""How `--where` compares text, such as a partition folder's name: numbers as numbers, and dates as dates."""

import contextlib
import datetime
import decimal
import operator
import re
from collections.abc import Callable
from typing import Any

from yarn_bootstrap.data.files import Condition
from yarn_bootstrap.errors import DataError, UsageError

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_NUMBER = re.compile(r"[+-]?\d{1,40}(\.\d{1,40})?", re.ASCII)
_DATE = re.compile(r"(\d{4})(?:-(\d\d?)-(\d\d?)|(\d\d)(\d\d))(?:[T ](\d\d[\d:.]*))?", re.ASCII)


class BadCondition(UsageError):
    """It cannot be understood, or names no column that it can be about."""


def _number(text: str) -> decimal.Decimal | None:
    return decimal.Decimal(text) if _NUMBER.fullmatch(text) else None


def moment(text: str) -> datetime.datetime | None:
    if match := _DATE.fullmatch(text):
        with contextlib.suppress(ValueError):  # 2026-02-30 is no date
            day = datetime.date(*(int(part) for part in match.groups()[:5] if part))
            return datetime.datetime.combine(day, datetime.time.fromisoformat(match[6] or "00"))
    return None


def is_plain_text(text: str) -> bool:
    """Whether it compares as text does: it is no number, and no date but one written like 2026-01-31."""
    return _number(text) is None and (moment(text) is None or bool(re.fullmatch(r"\d{4}-\d\d-\d\d", text)))


def holds(condition: Condition, found: str | None) -> bool:
    """As in SQL, a null meets no condition."""
    compare = _OPERATORS[condition.operator]
    return found is not None and any(compare(*_pair(condition, found, each)) for each in condition.values)


def _pair(condition: Condition, found: str, wanted: str) -> tuple[Any, Any]:
    for kind in (_number, moment):
        if kind(found) is not None and kind(wanted) is not None:
            return kind(found), kind(wanted)
    is_typed = (_number(text) is not None or moment(text) is not None for text in (found, wanted))
    if condition.operator in ("<", "<=", ">", ">=") and any(is_typed):
        raise DataError(
            f"--where cannot order the partition {condition.column}={found} against {wanted!r}.\n"
            "  Both must be numbers, or dates like 2026-01-31, or else neither."
        )
    return found, wanted

"""Which partitions of a table to read: the conditions of `--where`, and whether each must be marked as finished."""

import contextlib
import datetime
import decimal
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from yarn_bootstrap.errors import DataError, UsageError

Partition = Sequence[tuple[str, str | None]]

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
_VALUE = r"""(?:'[^']*'|"[^"]*"|[^\s,'"()<>=!]+)"""
_CONDITION = re.compile(
    rf"""\s*(?P<column>[\w.-]+)
    (?: \s*(?P<operator>[<>=!]=|<>|[<>=])\s*(?P<value>{_VALUE})
      | \s+between\s+(?P<low>{_VALUE})\s+and\s+(?P<high>{_VALUE})
      | \s+in\s*\((?P<listed>\s*{_VALUE}(?:\s*,\s*{_VALUE})*)\s*\) )
    (?: \s*$ | (?:\s*,|\s+and\s)(?=\s*\S) )""",
    re.VERBOSE | re.IGNORECASE,
)
_NUMBER = re.compile(r"[+-]?\d{1,40}(\.\d{1,40})?", re.ASCII)
_DATE = re.compile(r"(\d{4})(?:-(\d\d?)-(\d\d?)|(\d\d)(\d\d))(?:[T ](\d\d[\d:.]*))?", re.ASCII)


class BadCondition(UsageError):
    """It cannot be understood, or names no partition column."""


def _number(text: str) -> decimal.Decimal | None:
    return decimal.Decimal(text) if _NUMBER.fullmatch(text) else None


def _moment(text: str) -> datetime.datetime | None:
    if match := _DATE.fullmatch(text):
        with contextlib.suppress(ValueError):  # 2026-02-30 is no date
            day = datetime.date(*(int(part) for part in match.groups()[:5] if part))
            return datetime.datetime.combine(day, datetime.time.fromisoformat(match[6] or "00"))
    return None


@dataclass(frozen=True)
class Condition:
    column: str
    operator: str
    values: tuple[str, ...]  # it holds if it holds for one of them

    def holds(self, found: str | None) -> bool:
        """As in SQL, a null partition meets no condition."""
        return found is not None and any(_OPERATORS[self.operator](*self._pair(found, v)) for v in self.values)

    def _pair(self, found: str, wanted: str) -> tuple[Any, Any]:
        for kind in (_number, _moment):
            if kind(found) is not None and kind(wanted) is not None:
                return kind(found), kind(wanted)
        is_typed = (_number(text) is not None or _moment(text) is not None for text in (found, wanted))
        if self.operator in ("<", "<=", ">", ">=") and any(is_typed):
            raise DataError(
                f"--where cannot order the partition {self.column}={found} against {wanted!r}.\n"
                "  Both must be numbers, or dates like 2026-01-31, or else neither."
            )
        return found, wanted


@dataclass(frozen=True)
class Selection:
    where: str = ""
    conditions: tuple[Condition, ...] = ()
    require_success: bool = False
    flag: str = "--where"  # that gave it

    @classmethod
    def parse(
        cls, where: str | Iterable[str] | None, require_success: bool = False, flag: str = "--where"
    ) -> "Selection":
        """All of `where` must hold."""
        texts = [where] if isinstance(where, str) else list(where or ())
        return cls(
            " and ".join(texts), tuple(c for text in texts for c in _conditions(text, flag)), require_success, flag
        )

    def admits(self, partition: Partition) -> bool:
        """Whether the columns that are known so far allow this folder."""
        return all(c.holds(value) for column, value in partition for c in self.conditions if c.column == column)

    def check_columns(self, partition: Partition, uri: str) -> None:
        """A condition that a file's folders do not decide would silently let the whole file through."""
        columns = [column for column, _ in partition]
        if unknown := [condition.column for condition in self.conditions if condition.column not in columns]:
            has = f"only {', '.join(columns)}" if columns else "none"
            raise BadCondition(
                f"{self.flag} names {unknown[0]}, which is no partition column of {uri}: it has {has}.\n"
                "  A partition column is a folder named like COLUMN=VALUE."
            )


EVERYTHING = Selection()


def _conditions(text: str, flag: str) -> list[Condition]:
    found: list[Condition] = []
    at = 0
    while at < len(text) or not found:
        if not (match := _CONDITION.match(text, at)):
            raise BadCondition(
                f"cannot understand {flag} {text!r} at {text[at:].strip()!r}.\n"
                "  Write it like: day>=2026-01-01 and day<2026-01-08 and country in (de, fr)"
            )
        column, at = match["column"], match.end()
        if match["low"]:
            found += [Condition(column, ">=", _values(match["low"])), Condition(column, "<=", _values(match["high"]))]
        else:
            found.append(Condition(column, match["operator"] or "=", _values(match["value"] or match["listed"])))
    return found


def _values(text: str) -> tuple[str, ...]:
    return tuple(value[1:-1] if value[0] in "'\"" else value for value in re.findall(_VALUE, text))

"""Which partitions of a table to read: the conditions of `--where`, and whether each must be marked as finished."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from yarn_bootstrap.data.comparing import BadCondition, holds
from yarn_bootstrap.data.files import Condition, Partition
from yarn_bootstrap.data.tables.snapshots import Versions

_VALUE = r"""(?:'[^']*'|"[^"]*"|[^\s,'"()<>=!]+)"""
_CONDITION = re.compile(
    rf"""\s*(?P<column>[\w.-]+)
    (?: \s*(?P<operator>[<>=!]=|<>|[<>=])\s*(?P<value>{_VALUE})
      | \s+between\s+(?P<low>{_VALUE})\s+and\s+(?P<high>{_VALUE})
      | \s+in\s*\((?P<listed>\s*{_VALUE}(?:\s*,\s*{_VALUE})*)\s*\) )
    (?: \s*$ | (?:\s*,|\s+and\s)(?=\s*\S) )""",
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class Selection:
    where: str = ""
    conditions: tuple[Condition, ...] = ()
    require_success: bool = False
    flag: str = "--where"  # that gave it
    versions: Versions = field(default_factory=Versions, compare=False)

    @classmethod
    def parse(
        cls,
        where: str | Iterable[str] | None,
        require_success: bool = False,
        flag: str = "--where",
        versions: Versions | None = None,
    ) -> "Selection":
        """All of `where` must hold."""
        texts = [where] if isinstance(where, str) else list(where or ())
        conditions = tuple(each for text in texts for each in _conditions(text, flag))
        return cls(" and ".join(texts), conditions, require_success, flag, versions or Versions())

    def admits(self, partition: Partition) -> bool:
        """Whether the columns that are known so far allow this folder."""
        pairs = (
            (c, value) for column, value in partition for c in self.conditions if c.column.lower() == column.lower()
        )
        return all(holds(*pair) for pair in pairs)

    def check_columns(self, partition: Partition, uri: str) -> None:
        """A condition that a file's folders do not decide would silently let the whole file through."""
        columns = [column for column, _ in partition]
        if unknown := [
            condition.column for condition in self.conditions if condition.column.lower() not in map(str.lower, columns)
        ]:
            has = f"only {', '.join(columns)}" if columns else "none"
            raise BadCondition(
                f"{self.flag} names {unknown[0]}, which is no partition column of {uri}: it has {has}.\n"
                "  A partition column is a folder named like COLUMN=VALUE."
            )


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

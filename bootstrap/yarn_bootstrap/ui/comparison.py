"""Several runs side by side: as cells of a table, and as a page."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from yarn_bootstrap.rundir import history
from yarn_bootstrap.ui import charts, markup
from yarn_bootstrap.ui.formats import duration, flag_value, number
from yarn_bootstrap.ui.markup import row, tag

Rows = Sequence[Mapping[str, Any]]


def labels(rows: Rows) -> list[str]:
    """A name that is not alone gets its run's id."""
    counts = collections.Counter(each["name"] for each in rows)
    return [
        each["name"] if each["name"] and counts[each["name"]] == 1 else f"{each['name'] or 'run'} ({each['id']})"
        for each in rows
    ]


def cells(rows: Rows) -> list[list[str]]:
    """The headings, and then a line for each run. Of the flags it has only those that differ."""
    columns = [("run", labels(rows)), ("state", [each["state"] for each in rows])]
    given = [(name, [each[name] for each in rows], "") for name in ("job", "workers", "ps")]
    given += [(name, [each["params"].get(name) for each in rows], "default") for name in _keys(rows, "params")]
    for name, values, absent in given:
        if any(value != values[0] for value in values):
            columns.append((name, [absent if value is None else flag_value(value) for value in values]))
    measured: list[tuple[str, list[Any], Any]] = [
        (name, [each["metrics"].get(name) for each in rows], number) for name in _keys(rows, "metrics")
    ]
    measured.append(("steps", [each["global_step"] for each in rows], "{:,}".format))
    measured.append(("time", [each["seconds"] for each in rows], duration))
    measured.append(("container-hours", [each["container_hours"] for each in rows], number))
    columns += [(name, ["" if v is None else show(v) for v in values]) for name, values, show in measured]
    return [list(line) for line in zip(*([name, *texts] for name, texts in columns), strict=True)]


def _keys(rows: Rows, part: str) -> list[str]:
    return list(dict.fromkeys(name for each in rows for name in each[part]))


def page(rows: Rows, histories: Sequence[Sequence[history.Point]]) -> str:
    headings, *lines = cells(rows)
    names, title = labels(rows), f"{len(rows):,} run{'s' * (len(rows) != 1)}"
    table = tag("table", row("th", headings), *(row("td", line) for line in lines))
    end = max((point["step"] for points in histories for point in points), default=0)
    curves = charts.section(charts.of_runs(dict(zip(names, histories, strict=True))), "step", end, order=names)
    return markup.document(title, tag("main", tag("h1", title), tag("div", table, id="runs", tabindex="0"), curves))

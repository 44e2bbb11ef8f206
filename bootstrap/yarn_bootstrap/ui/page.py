"""A run as one HTML page that loads nothing else. All text in it that is not ours goes through `_tag`."""

import base64
import hashlib
import time
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib import resources

from yarn_bootstrap.protocol.status import Status, restart_text
from yarn_bootstrap.rundir import history
from yarn_bootstrap.rundir.logs import Line
from yarn_bootstrap.ui import charts

OTHER_CHARTS = 9
TABLE_CHARTS = {"rows": "Table rows", "bytes": "Table MiB", "admitted": "Rows admitted", "evicted": "Rows evicted"}
LOG_CHARACTERS = 1 << 20  # of all tasks together

Tails = Mapping[tuple[str, int], Sequence[Line]]


class _Markup(str):
    """Text that is HTML already."""


def _tag(name: str, *children: object, **attributes: str) -> _Markup:
    opening = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, _Markup) else escape(str(child)) for child in children)
    return _Markup(f"<{name}{opening}>{inside}</{name}>")


def render(status: Status, points: Sequence[history.Point], tails: Tails, live: bool) -> str:
    """A `live` page fetches itself again every few seconds."""
    style, script = (resources.files(__package__).joinpath(f"page.{kind}").read_text() for kind in ("css", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    allowed = "default-src 'none'; style-src 'unsafe-inline'"
    allowed += f"; script-src 'sha256-{digest}'; connect-src 'self'" if live else ""
    started = status.get("started") or time.time()
    main = _tag(
        "main",
        _heading(status),
        *([_tag("h2", "Failure"), _tag("pre", status["error"], id="failure")] if status["error"] else []),
        _figures(status, time.time() - started),
        _charts(status, points, started),
        _tag("h2", "Tasks"),
        _tasks(status, tails),
        _tag("h2", "Timeline"),
        _timeline(status, started),
        *([_tag("h2", "Notes"), _tag("ul", *(_tag("li", note) for note in status["notes"]))] * bool(status["notes"])),
    )
    title = _tag("title", f"{status['name'] or 'run'}: {status['state']}")
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{allowed}">'
        f'<meta name="viewport" content="width=device-width">{title}<style>{style}</style></head>'
        f"<body>{main}{f'<script>{script}</script>' * live}</body></html>"
    )


def _heading(status: Status) -> _Markup:
    board = [" · ", _tag("a", "TensorBoard", href=status["tensorboard"])] if status["tensorboard"] else []
    return _tag(
        "header",
        _tag("h1", status["name"] or "run", " ", _tag("span", status["state"], id="state", class_=status["state"])),
        _tag("p", status["id"] or "", " · ", status["ckp_dir"] or "", *board, class_="quiet"),
    )


def _figures(status: Status, seconds: float) -> _Markup:
    step = status["global_step"]
    figures = {
        "step": None if step is None else f"{step:,}" + (f" of {status['last_step']:,}" if status["last_step"] else ""),
        "examples": status["examples"] and f"{status['examples']:,}",
        "time": charts.duration(seconds),
        "now": status.get("activity"),
        "restarts": str(status["restarts"]),
        **{name: charts.number(value) for name, value in list(status["metrics"].items())[:OTHER_CHARTS]},
    }
    return _tag("dl", *(_tag("div", _tag("dt", name), _tag("dd", text)) for name, text in figures.items() if text))


def _charts(status: Status, points: Sequence[history.Point], started: float) -> _Markup:
    groups: dict[str, dict[str, list[tuple[float, float]]]] = {"Loss": {}, "Accuracy": {}, "Throughput": {}}
    for point in points:
        for name, value in point["values"].items():
            groups.setdefault(_group_of(name), {}).setdefault(name, []).append((point["time"] - started, value))
    seconds = max(4, points[-1]["time"] - started if points else 0)
    marks = [restart["time"] - started for restart in status["restart_log"]]
    shown = [*list(groups.items())[: 3 + OTHER_CHARTS], *_table_series(points, started).items()]
    return _tag("section", *(_Markup(charts.line_chart(title, series, seconds, marks)) for title, series in shown))


def _table_series(points: Sequence[history.Point], started: float) -> dict[str, dict[str, list[tuple[float, float]]]]:
    groups: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for point in points:
        for name, table in point.get("tables", {}).items():
            for key, title in TABLE_CHARTS.items():
                value = table[key] / (1 << 20) if key == "bytes" else table[key]
                groups.setdefault(title, {}).setdefault(name, []).append((point["time"] - started, value))
    return groups


def _group_of(name: str) -> str:
    if name in (history.EXAMPLES, history.STEPS):
        return "Throughput"
    if "accuracy" in name or name.endswith(("_auc", "_acc")):
        return "Accuracy"
    return "Loss" if "loss" in name else name.removeprefix("train_").removeprefix("test_")


def _row(kind: str, cells: Iterable[object]) -> _Markup:
    return _tag("tr", *(_tag(kind, cell) for cell in cells))


def _tasks(status: Status, tails: Tails) -> _Markup:
    rows = [_row("th", ["Task", "State", "Host", "Step", "Memory", "Log"])]
    for task in status["tasks"]:
        lines = [line.text for line in tails.get((task["role"], task["index"]), ())]
        text = "\n".join(lines)[-(LOG_CHARACTERS // len(status["tasks"])) :]
        log = _tag("details", _tag("summary", lines[-1][:200] if lines else ""), _tag("pre", text), id=_id_of(task))
        step = "" if task["step"] is None else f"{task['step']:,}"
        memory = f"{task['memory_mib']:,} MiB" if task.get("memory_mib") else ""
        state = _tag("span", task["state"], class_=task["state"])
        rows.append(
            _row("td", [f"{task['role']} {task['index']}", state, task["host"], step, memory, log if lines else ""])
        )
    return _tag("table", *rows, id="tasks")


def _id_of(task: Mapping[str, object]) -> str:
    return f"log-{task['role']}-{task['index']}"


def _timeline(status: Status, started: float) -> _Markup:
    rows = [_row("td", ["0:00", "the run", f"started at {time.strftime('%F %T %Z', time.localtime(started))}"])]
    for restart in status["restart_log"]:
        rows.append(_row("td", [charts.duration(restart["time"] - started), restart["task"], restart_text(restart)]))
    if status["exit_code"] is not None:
        rows.append(_row("td", [charts.duration(time.time() - started), "the run", status["state"]]))
    return _tag("table", *rows, id="timeline")

"""How a run's numbers went, in a bounded number of points."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

from yarn_bootstrap import storage
from yarn_bootstrap.protocol.status import Status
from yarn_bootstrap.storage import documents

VERSION = 1
FILE = "history.json"  # in the run's folder of logs
POINTS = 1000
RATE_POINTS = 3  # that a rate is taken over, since heartbeats do not keep time with the points
LOSS, EXAMPLES, STEPS = "loss", "examples a second", "steps a second"
TABLES = 12  # that are charted, the largest first

Point = dict[str, Any]  # "time", "step", "values" by name with None for one that is not finite, and perhaps "tables"


def read(folder: str) -> list[Point]:
    return documents.read(uri, VERSION)["points"] if storage.stat(uri := storage.join(folder, FILE)) else []


def by_step(points: Sequence[Point], names: Iterable[str]) -> dict[str, dict[int, float | None]]:
    """Each series, without the steps that were rolled back."""
    kept: list[Point] = []
    for point in points:
        while kept and kept[-1]["step"] > point["step"]:
            kept.pop()
        kept.append(point)
    found = {name: {each["step"]: each["values"][name] for each in kept if name in each["values"]} for name in names}
    return {name: series for name, series in found.items() if series}


def _measures(status: Status) -> dict[str, float]:
    """Without the copies of the best evaluation. One of the job's that has the name of one of ours is renamed."""
    given = status["gauges"] | status["metrics"]
    copies = {f"best_{name}" for name in (*given, "step")} if "best_step" in given else ()
    ours = (EXAMPLES, STEPS, *[LOSS] * (status["loss"] is not None))
    return {
        f"{name} (reported)" if name in ours else name: value for name, value in given.items() if name not in copies
    }


class History:
    """A point a second at first. When there are too many, every other one goes, and they come half as often."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._every = 1.0
        self._counted: collections.deque[tuple[float, int, int]] = collections.deque(maxlen=RATE_POINTS)
        self._metrics: dict[str, float] = {}

    def add(self, status: Status, now: float, last: bool = False) -> None:
        measured = _measures(status)
        if status["global_step"] is None and not (status["examples"] or measured):
            return
        if self._counted and now - self._counted[-1][0] < self._every and not last:
            return
        step, examples = status["global_step"] or 0, status["examples"]
        values = {name: value for name, value in measured.items() if self._metrics.get(name) != value}
        if status["loss"] is not None:
            values[LOSS] = status["loss"]
        if self._counted and not last:
            then, steps_before, examples_before = self._counted[0]
            if examples:
                values[EXAMPLES] = (examples - examples_before) / (now - then)
            if status["global_step"] is not None:
                values[STEPS] = max(0, step - steps_before) / (now - then)
        self._counted.append((now, step, examples))
        self._metrics = measured
        finite = {name: float(f"{value:.6g}") if math.isfinite(value) else None for name, value in values.items()}
        tables = dict(sorted(status["tables"].items(), key=lambda pair: -pair[1]["bytes"])[:TABLES])
        point = {"time": round(now, 2), "step": step, "values": finite}
        points = [*self.points, point | {"tables": tables} if tables else point]
        if len(points) > POINTS:
            pairs = zip(points[:-1:2], points[1::2], strict=False)
            thinned = [late | {"values": early["values"] | late["values"]} for early, late in pairs]
            points, self._every = thinned + points[2 * len(thinned) :], 2 * self._every
        self.points = points  # a new list, since other threads read it

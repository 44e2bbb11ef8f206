"""How a run's numbers went, in a bounded number of points. Pure logic."""

import collections
import math
from typing import Any

from yarn_bootstrap.protocol.status import Status

VERSION = 1
FILE = "history.json"  # in the run's folder of logs
POINTS = 1000
RATE_POINTS = 3  # that a rate is taken over, since heartbeats do not keep time with the points
LOSS, EXAMPLES, STEPS = "loss", "examples a second", "steps a second"
TABLES = 12  # that are charted, the largest first

Point = dict[str, Any]  # "time", "step", "values" by name, and perhaps the status's "tables"


class History:
    """A point a second at first. When there are too many, every other one goes, and they come half as often."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._every = 1.0
        self._counted: collections.deque[tuple[float, int, int]] = collections.deque(maxlen=RATE_POINTS)
        self._metrics: dict[str, float] = {}

    def add(self, status: Status, now: float, last: bool = False) -> None:
        if status["global_step"] is None and not status["examples"]:
            return
        if self._counted and now - self._counted[-1][0] < self._every and not last:
            return
        step, examples = status["global_step"] or 0, status["examples"]
        measured = {n: v for n, v in (status["gauges"] | status["metrics"]).items() if not n.startswith("best_")}
        values = {name: value for name, value in measured.items() if self._metrics.get(name) != value}
        if status["loss"] is not None:
            values[LOSS] = status["loss"]
        if self._counted and not last:
            then, steps_before, examples_before = self._counted[0]
            name, done = (EXAMPLES, examples - examples_before) if examples else (STEPS, max(0, step - steps_before))
            values[name] = done / (now - then)
        self._counted.append((now, step, examples))
        self._metrics = measured
        finite = {name: float(f"{value:.6g}") for name, value in values.items() if math.isfinite(value)}
        tables = dict(sorted(status["tables"].items(), key=lambda pair: -pair[1]["bytes"])[:TABLES])
        point = {"time": round(now, 2), "step": step, "values": finite}
        points = [*self.points, point | {"tables": tables} if tables else point]
        if len(points) > POINTS:
            pairs = zip(points[:-1:2], points[1::2], strict=False)
            thinned = [late | {"values": early["values"] | late["values"]} for early, late in pairs]
            points, self._every = thinned + points[2 * len(thinned) :], 2 * self._every
        self.points = points  # a new list, since other threads read it

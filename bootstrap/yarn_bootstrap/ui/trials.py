"""How a sweep looks to a person: a live table on a terminal, and anywhere else a line for each change."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from yarn_bootstrap.progress import SayOnce, say
from yarn_bootstrap.protocol import metrics
from yarn_bootstrap.protocol.status import LIVE_STATES
from yarn_bootstrap.ui.formats import flag_value, number, table

Trials = Sequence[Mapping[str, Any]]  # as `--json` has them


def _score(trial: Mapping[str, Any], metric: str) -> float:
    return metrics.value_of(metric, trial["metrics"])


def _table(trials: Trials, metric: str) -> str:
    params = list(trials[0]["params"]) if trials else []
    shown = list(dict.fromkeys([metric, *["loss"] * any("loss" in each["metrics"] for each in trials)]))
    rows = [["trial", "state", *params, "steps", *shown]]
    for each in trials:
        done = f" {each['fraction']:.0%}" if each["state"] == "running" and each.get("fraction") else ""
        steps = "" if each["global_step"] is None else f"{each['global_step']:,}"
        scores = ["" if math.isnan(score := _score(each, name)) else number(score) for name in shown]
        rows.append(
            [each["name"], each["state"] + done, *(flag_value(each["params"][n]) for n in params), steps, *scores]
        )
    return table(rows)


def _values(trial: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={flag_value(value)}" for name, value in trial["params"].items())


def summary(result: Mapping[str, Any]) -> str:
    """All but the error."""
    lines, metric = [_table(result["trials"], result["metric"])], result["metric"]
    if best := result["best"]:
        title = "best" if result["state"] == "succeeded" else "best so far"
        lines.append(f"\n{title}: {best['name']}, with {metric} {number(_score(best, metric))} at {_values(best)}")
        lines += [f"  export: {result['export_dir']}"] * bool(result["export_dir"])
        lines.append(f"  to repeat it: {best['command']}")
    return "\n".join(lines)


class TrialDisplay:
    """`sign` is 1 if more of the metric is better."""

    def __init__(self, metric: str, sign: int, wanted: int, earlier: Trials) -> None:
        self._metric, self._sign, self._wanted = metric, sign, wanted
        self._states = {each["name"]: each["state"] for each in earlier if each["state"] not in LIVE_STATES}
        self.say_once = SayOnce()
        self._console = Console(stderr=True)
        self._live = Live(console=self._console, transient=True, redirect_stdout=False) if sys.stderr.isatty() else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, trials: Trials) -> None:
        for each in trials:
            is_news = each["state"] not in ("pending", self._states.get(each["name"]))
            self._states[each["name"]] = each["state"]
            if is_news and (each["error"] or not self._live):
                say(f"{each['name']} {each['state']}: {self._news(each)}")
        if self._live:
            over = sum(each["state"] not in LIVE_STATES for each in trials)
            text = f"{_table(self._fitting(trials), self._metric)}\n{over:,} of {self._wanted:,} trials are over"
            self._live.update(Text(text, no_wrap=True))

    def _news(self, trial: Mapping[str, Any]) -> str:
        if trial["error"]:
            return trial["error"].partition("\n")[0]
        if trial["state"] == "succeeded":
            return f"{self._metric} {number(_score(trial, self._metric))}"
        return _values(trial) if trial["state"] == "running" else f"at step {trial['global_step'] or 0:,}"

    def _fitting(self, trials: Trials) -> Trials:
        """In a window that is too low for all, the live ones and the best."""

        def rank(trial: Mapping[str, Any]) -> tuple[bool, float]:
            score = self._sign * _score(trial, self._metric)
            return trial["state"] not in LIVE_STATES, math.inf if math.isnan(score) else -score

        kept = {each["name"] for each in sorted(trials, key=rank)[: max(1, self._console.height - 3)]}
        return [each for each in trials if each["name"] in kept]

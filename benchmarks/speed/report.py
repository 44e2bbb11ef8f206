"""The results as a table and a plot."""

import json
import math
import statistics
from pathlib import Path

from bench import Samples, Target
from matplotlib import pyplot

COLUMNS = 2


def write(samples: Samples, targets: list[Target], folder: Path) -> str:
    """Returns the table."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = ["| Measure | Side | Median | Least to most |", "|---|---|---|---|"]
    for measure, sides in samples.items():
        for place, (side, values) in enumerate(sides.items()):
            middle, span = _number(statistics.median(values)), f"{_number(min(values))} to {_number(max(values))}"
            lines.append(f"| {'' if place else measure} | {side} | {middle} | {span} |")
    lines += ["", "| Target | Measured | Wanted | |", "|---|---|---|---|"]
    for each in targets:
        wanted = f"{'at least' if each.at_least else 'at most'} {each.bound:g}"
        lines.append(f"| {each.what} | {each.value:.2f} | {wanted} | {'met' if each.met else 'MISSED'} |")
    (folder / "speed.md").write_text("\n".join([*lines, ""]))
    (folder / "samples.json").write_text(json.dumps(samples, indent=1))
    plot(samples, folder / "speed.png")
    return "\n".join(lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.4g}" if value >= 80 else f"{value:.3g}"


def plot(samples: Samples, path: Path) -> None:
    rows = math.ceil(len(samples) / COLUMNS)
    figure, panels = pyplot.subplots(rows, COLUMNS, figsize=(13, 2.2 * rows), layout="constrained", squeeze=False)
    for panel in panels.flat[len(samples) :]:
        panel.remove()
    for panel, (measure, sides) in zip(panels.flat, samples.items(), strict=False):
        finite = {side: values for side, values in sides.items() if max(values) < math.inf}
        for side, values in finite.items():
            middle = statistics.median(values)
            panel.barh(side, middle, color="lightsteelblue", xerr=[[middle - min(values)], [max(values) - middle]])
            panel.annotate(f" {_number(middle)}", (max(values), side), va="center", fontsize=8)
        panel.set_title(measure, loc="left", fontsize=10)
        panel.margins(x=0.15)
        panel.invert_yaxis()
        panel.tick_params(labelsize=8)
    figure.savefig(path, dpi=80)
    pyplot.close(figure)

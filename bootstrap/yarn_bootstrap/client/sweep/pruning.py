"""Early stopping: which trials clearly lag behind the best. Pure logic.

A curve has a metric's values by position. That is the step, or for a run by epochs the examples, so that trials are
compared after the same share of their budget whatever their batch size.
"""

import bisect
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

from yarn_bootstrap.protocol import metrics

POINTS = 200  # of a curve
WARM_UP, TOO_LATE = 0.1, 0.8  # of a whole trial
WINDOW = 0.5  # a trial is judged by its values from this share of its position on
NOISE_MARGIN, RELATIVE_MARGIN = 3, 0.005  # standard errors of the gap, and a share of the best value

Curve = list[list[float]]
Curves = Mapping[str, Curve]


def proxies(metric: str) -> list[str]:
    """What may stand for the metric while a trial runs, the most faithful first."""
    quantity = metrics.quantity_of(metric)
    return list(dict.fromkeys([metric, f"val_{quantity}", f"train_{quantity}", quantity, "val_loss", "loss"]))


def extended(curve: Curve, position: float, value: float) -> Curve:
    """A value that has not changed is no new measure. Those beyond `position` were rolled back."""
    if curve and curve[-1][1] == value:
        return curve
    kept = [point for point in curve if point[0] < position]
    return [*(kept[1::2] if len(kept) >= POINTS else kept), [position, value]]


def choose_proxy(metric: str, finished: Sequence[Curves]) -> str | None:
    """The first that a finished trial has measured on its way."""
    return next((n for n in proxies(metric) if any(len(curves.get(n, ())) > 2 for curves in finished)), None)


def lags(own: Curve, rivals: Sequence[Curve], length: float, sign: int) -> bool:
    """`length` is the position at which a trial ends, and `sign` is 1 if more is better."""
    if not own or not WARM_UP * length <= (position := own[-1][0]) <= TOO_LATE * length:
        return False
    recent = [point for point in own if point[0] >= WINDOW * position]
    slack = 0.02 * length  # since two trials are not seen at the very same positions
    peers = [each for each in rivals if each and each[0][0] - slack <= position <= each[-1][0] + slack]
    if not peers:
        return False
    best = max(_level(each, [place for place, _ in recent], sign) for each in peers)
    gap = best - sign * statistics.fmean(value for _, value in recent)
    noise = math.hypot(_noise(own), statistics.median(map(_noise, peers))) / len(recent) ** 0.5
    return gap > max(NOISE_MARGIN * noise, RELATIVE_MARGIN * abs(best))


def _level(curve: Curve, positions: Sequence[float], sign: int) -> float:
    """Its signed mean there, or one measure earlier if that is worse: a value is seen a little after it was taken."""
    interval = statistics.median([b[0] - a[0] for a, b in itertools.pairwise(curve)] or [0])
    return min(sign * statistics.fmean(_at(curve, place - shift) for place in positions) for shift in (0, interval))


def _at(curve: Curve, position: float) -> float:
    after = bisect.bisect_left(curve, position, key=lambda point: point[0])
    if after in (0, len(curve)):
        return curve[min(after, len(curve) - 1)][1]
    (left, low), (right, high) = curve[after - 1], curve[after]
    return low + (high - low) * (position - left) / (right - left)


def _noise(curve: Curve) -> float:
    """About the standard deviation of one measure. Second differences leave the trend out."""
    changes = [b[1] - a[1] for a, b in itertools.pairwise(curve)]
    return 0.6 * statistics.median([abs(b - a) for a, b in itertools.pairwise(changes)] or [0])

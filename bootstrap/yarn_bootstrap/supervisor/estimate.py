"""When the training will end, at its recent pace. Pure logic."""

import collections

WINDOW_SECONDS, FEWEST_POINTS = 60, 8  # the pace is taken over whichever is longer
LEAST_SECONDS = 1.5  # of training, before there is an estimate


class Estimate:
    """By records, the share that is done moves only when a split ends, so only its changes are counted."""

    def __init__(self) -> None:
        self._points: collections.deque[tuple[float, float]] = collections.deque()

    def add(self, fraction: float | None, now: float) -> None:
        points = self._points
        if points and (fraction or 0) < points[-1][1]:  # a roll-back
            points.clear()
        if fraction and not (points and fraction == points[-1][1]):
            points.append((now, fraction))
        while len(points) > FEWEST_POINTS and now - points[1][0] > WINDOW_SECONDS:
            points.popleft()

    def seconds_left(self, now: float) -> float | None:
        if not self._points or self._points[-1][0] - self._points[0][0] < LEAST_SECONDS:
            return None
        (began, first), (moved, last) = self._points[0], self._points[-1]
        seconds, gap = (1 - last) * (moved - began) / (last - first), (moved - began) / (len(self._points) - 1)
        return round(max(0, seconds - min(now - moved, gap)), 1)

"""Line charts as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

WIDTH, HEIGHT = 420, 190
LEFT, RIGHT, TOP, BOTTOM = 52, 14, 10, 24
COLOURS = ("#2563eb", "#d97706", "#059669", "#9333ea", "#0891b2", "#be185d")
DOTTED = 30  # a series with fewer points shows each

Series = Sequence[tuple[float, float]]  # seconds since the start, and values


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def ticks(low: float, high: float) -> list[float]:
    """Round values, of which the first and the last enclose the range."""
    low, high = max(low, -1e300), min(high, 1e300)
    span = max(high - low, abs(high) * 1e-3, 1e-12) if high != low else abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 5)
    first = math.floor(low / step)
    return [place * step for place in range(first, max(math.ceil(high / step), first + 1) + 1)]


def line_chart(title: str, series: Mapping[str, Series], seconds: float, marks: Sequence[float]) -> str:
    """`marks` are the times of restarts."""
    values = [value for points in series.values() for _, value in points]
    if not values:
        return f'<figure><figcaption>{escape(title)}</figcaption><p class="quiet">Nothing measured.</p></figure>'
    levels = ticks(min(values), max(values))

    def x(time: float) -> str:
        return f"{LEFT + (WIDTH - LEFT - RIGHT) * min(1, max(0, time / seconds)):.1f}"

    def y(value: float) -> str:
        return f"{HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * (value - levels[0]) / (levels[-1] - levels[0]):.1f}"

    parts, legend = [], []
    for level in levels:
        parts.append(f'<path class="grid" d="M{LEFT} {y(level)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(level)}" dy="4" text-anchor="end">{number(level)}</text>')
    for time in (seconds * quarter / 4 for quarter in range(5)):
        parts.append(f'<text x="{x(time)}" y="{HEIGHT - 6}" text-anchor="middle">{duration(time)}</text>')
    parts += [f'<path class="restart" d="M{x(time)} {TOP}V{HEIGHT - BOTTOM}"/>' for time in marks]
    for place, (name, points) in enumerate(series.items()):
        colour, path = COLOURS[place % len(COLOURS)], " ".join(f"{x(time)},{y(value)}" for time, value in points)
        parts.append(f'<polyline fill="none" stroke="{colour}" stroke-width="1.8" points="{path}"/>')
        dots = points if len(points) < DOTTED else points[-1:]
        parts += [f'<circle cx="{x(time)}" cy="{y(value)}" r="2.5" fill="{colour}"/>' for time, value in dots]
        legend.append(f'<span style="color:{colour}">{escape(name)} <b>{number(points[-1][1])}</b></span>')
    return (
        f"<figure><figcaption>{escape(title)} {' '.join(legend)}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg></figure>'
    )

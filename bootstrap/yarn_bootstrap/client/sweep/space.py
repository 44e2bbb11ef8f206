"""`--param`: which values a flag may take. Pure logic."""

import csv
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.protocol import job_args

_NUMBER = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*"
_RANGE = re.compile(rf"\s*(log\s*:)?{_NUMBER}:{_NUMBER}", re.IGNORECASE)
_FORMS = "NAME=A,B,C, NAME=LOW:HIGH or NAME=log:LOW:HIGH"
DIGITS = 4  # of a chosen number, beyond those that its bounds share

Value = str | int | float | bool


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool
    is_whole: bool

    def rounded(self, value: float) -> float:
        shared = math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))
        short = float(f"{value:.{DIGITS + max(0, round(shared))}g}")
        return round(value) if self.is_whole else min(self.high, max(self.low, short))


Space = dict[str, Range | list[Value]]


def parse(params: Sequence[str]) -> Space:
    """The values of a list are still text, and a range is whole if its bounds are written so."""
    space: Space = {}
    for param in params:
        flag, equals, text = param.partition("=")
        if not (equals and re.fullmatch(r"[\w.]+", name := flag.strip().lstrip("-").replace("-", "_"))):
            raise UsageError(f"--param {param!r} is not like {_FORMS}")
        if name in space:
            raise UsageError(f"--param {name} is given twice")
        space[name] = _range(name, match) if (match := _RANGE.fullmatch(text)) else _list(name, text)
    return space


def _range(name: str, match: re.Match[str]) -> Range:
    text, low, high = match[0], float(match[2]), float(match[3])
    if not 0 < high - low < math.inf:
        raise UsageError(f"--param {name}: LOW must be below HIGH, and both finite, in {text}")
    if match[1] and low <= 0:
        raise UsageError(f"--param {name}: a log range starts above 0, and {text} does not")
    return Range(low, high, bool(match[1]), not re.search(r"[.e]", match[2] + match[3], re.IGNORECASE))


def _list(name: str, text: str) -> list[Value]:
    try:
        values = [value.strip() for value in next(csv.reader([text], skipinitialspace=True, strict=True))]
    except csv.Error as error:
        raise UsageError(f"--param {name}: cannot read the list {text!r}: {error}") from None
    if not (values and all(values)):
        raise UsageError(f"--param {name} has an empty value. Is a variable in the command unset?")
    if re.match(r"\s*log\s*:", text, re.IGNORECASE):
        raise UsageError(f"--param {name}={text} is not like {_FORMS}")
    return [*values]


def samples(space: Space) -> dict[str, list[str]]:
    """What the job must accept: each value of a list, and both ends of a range."""
    return {
        name: [f"{end:.15g}" for end in (each.low, each.high)] if isinstance(each, Range) else list(map(str, each))
        for name, each in space.items()
    }


def typed(space: Space, flags: Mapping[str, Sequence[Value]]) -> Space:
    """`flags` has the samples as the job reads them. Those that it reads in a way of its own are taken as they look."""
    found: Space = {}
    for name, each in space.items():
        if not isinstance(each, Range):
            values = flags.get(name) or [job_args.typed(str(text), exactly=True) for text in each]
            found[name] = list(dict.fromkeys(values))
            continue
        kinds = set(map(type, flags.get(name, ())))
        if not kinds <= {int, float}:
            raise UsageError(f"--param {name} is a range, but the job's --{name} is no number. Give a list.")
        is_whole = kinds == {int} if kinds else each.is_whole
        low, high = (int(end) if is_whole else end for end in (each.low, each.high))
        found[name] = Range(low, high, each.is_log, is_whole)
    return found


def grid_size(space: Space) -> int | None:
    """None unless all are lists."""
    sizes = [len(each) for each in space.values() if isinstance(each, list)]
    return math.prod(sizes) if len(sizes) == len(space) else None


def grid_point(space: Space, index: int) -> dict[str, Value]:
    """The last parameter changes fastest."""
    point = {}
    for name, values in reversed(space.items()):
        assert isinstance(values, list)
        index, place = divmod(index, len(values))
        point[name] = values[place]
    return dict(reversed(point.items()))

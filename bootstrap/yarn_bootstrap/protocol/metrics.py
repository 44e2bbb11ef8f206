"""What a metric's name says: which one is meant, and whether more of it is better."""

import math
import re
from collections.abc import Collection, Mapping

_LOWER_IS_BETTER = re.compile(
    r"loss|error|entropy|hinge|divergence|poisson|logcosh|false_|perplexity|brier|deviance"
    r"|(^|[^a-z])(r?m(ae|se|sle)|[sw]?mape|nll|ppl|[wc]er|cost|err|kl|ece|f[pn]r)($|[^a-z])",
    re.IGNORECASE,
)


def parse_choice(choice: str | None) -> tuple[str, str]:
    """The direction and the name in NAME, min:NAME or max:NAME. Either may be empty."""
    given = re.fullmatch(r"(?:(min|max):)?(.*)", (choice or "").strip(), re.IGNORECASE | re.DOTALL)
    assert given
    return (given[1] or "").lower(), given[2].strip()


def direction_of(name: str) -> str:
    return "min" if _LOWER_IS_BETTER.search(name) else "max"


def find(name: str, measured: Collection[str]) -> str | None:
    """The one that `name` stands for, perhaps in another letter case."""
    spellings = name.lower(), name.lower().replace("validation_", "val_", 1)
    alike = [name] if name in measured else [each for each in measured if each.lower() in spellings]
    return alike[0] if len(alike) == 1 else None


def value_of(name: str, measured: Mapping[str, float]) -> float:
    """NaN if `name` stands for none of them."""
    return measured.get(find(name, measured) or "", math.nan)


def quantity_of(name: str) -> str:
    """What it measures, on whichever part of the data."""
    return re.sub(r"^(train|val|validation|test)_(?=.)", "", name)

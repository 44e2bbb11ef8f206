"""`--best_metric`: which evaluation is the best so far. Pure logic."""

import math
import re
from collections.abc import Callable, Mapping

from yarn_bootstrap.errors import DataError, UsageError

_LOWER_IS_BETTER = re.compile(
    r"loss|error|entropy|hinge|divergence|poisson|logcosh|false_|perplexity|brier|deviance"
    r"|(^|[^a-z])(r?m(ae|se|sle)|[sw]?mape|nll|ppl|[wc]er|cost|err|kl|ece|f[pn]r)($|[^a-z])",
    re.IGNORECASE,
)


class BestMetric:
    """`choice` is NAME, min:NAME or max:NAME. With no name, it is the first metric."""

    def __init__(self, choice: str | None, note: Callable[[str], None]) -> None:
        given = re.fullmatch(r"(?:(min|max):)?(.*)", (choice or "").strip(), re.IGNORECASE | re.DOTALL)
        assert given
        self.name, self.misses = given[2].strip(), 0
        self._direction, self._note = (given[1] or "").lower(), note
        self._best: float | None = None
        self.nans = 0  # before there was a best
        self._met_nan = False

    def is_best(self, metrics: Mapping[str, float]) -> bool:
        """NaN never is. Until there is a best it is no miss either, since there would be no model to stop at."""
        if not metrics:
            raise DataError("an evaluator needs validation or test data: give --validation_data or --eval_data")
        self._settle(metrics)
        score = metrics[self.name] * (-1 if self._direction == "min" else 1)
        if math.isnan(score) and not self._met_nan:
            self._met_nan = True
            self._note(f"{self.name} was NaN in an evaluation. Such a checkpoint is never taken as the best")
        if not math.isnan(score) and (self._best is None or score > self._best):
            self._best, self.misses = score, 0
            return True
        self.misses += self._best is not None
        self.nans += self._best is None
        return False

    def _settle(self, metrics: Mapping[str, float]) -> None:
        if self.name not in metrics:
            spellings = self.name.lower(), self.name.lower().replace("validation_", "val_", 1)
            alike = [name for name in metrics if name.lower() in spellings] if self.name else [*metrics][:1]
            if len(alike) != 1:
                raise UsageError(f"--best_metric is {self.name}, but the job measures {', '.join(metrics)}")
            self.name = alike[0]
        if not self._direction:
            is_lower = bool(_LOWER_IS_BETTER.search(self.name))
            self._direction, word, other = ("min", "lowest", "max") if is_lower else ("max", "highest", "min")
            self._note(
                f"by its name, the best checkpoint is that of the {word} {self.name}."
                f" If not, give --best_metric {other}:{self.name}"
            )

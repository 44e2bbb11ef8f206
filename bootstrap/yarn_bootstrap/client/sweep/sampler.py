"""Chooses the next trial's values, from nothing but the trials so far. So a sweep can go on from its files."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from yarn_bootstrap import extras
from yarn_bootstrap.client.sweep.space import Range, Space, Value, grid_point, grid_size
from yarn_bootstrap.client.sweep.trial import Trial


def require(space: Space) -> Any:
    return None if grid_size(space) else extras.load("optuna", "sweep", "a --param that is a range", "")


def choose(
    space: Space, trials: Sequence[Trial], wanted: int, seed: int, gain: Callable[[Trial], float]
) -> dict[str, Value]:
    """A sweep of `wanted` trials looks for the largest `gain` of one that succeeded."""
    if not (size := grid_size(space)):
        return _by_optuna(space, trials, seed, gain)
    tried, generator = [trial.params for trial in trials], random.Random(seed)
    indexes = range(size) if wanted >= size else (generator.randrange(size) for _ in itertools.count())
    return next(point for index in indexes if (point := grid_point(space, index)) not in tried)


def _by_optuna(space: Space, trials: Sequence[Trial], seed: int, gain: Callable[[Trial], float]) -> dict[str, Value]:
    """A trial that did not succeed counts as worse than all that did, so its neighbours are avoided."""
    optuna = require(space)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    states, distributions = optuna.trial.TrialState, {name: _of(each, optuna) for name, each in space.items()}
    sampler = optuna.samplers.TPESampler(seed=random.Random(f"{seed} {len(trials)}").getrandbits(32))
    study = optuna.create_study(sampler=sampler, direction="maximize")
    for trial in trials:
        value = gain(trial) if trial.state == "succeeded" and math.isfinite(gain(trial)) else None
        state = states.COMPLETE if value is not None else states.PRUNED if trial.is_over else states.RUNNING
        study.add_trial(
            optuna.trial.create_trial(state=state, value=value, params=trial.params, distributions=distributions)
        )
    chosen = study.ask(distributions).params
    return {
        name: each.rounded(chosen[name]) if isinstance(each, Range) else chosen[name] for name, each in space.items()
    }


def _of(values: Range | list[Value], optuna: Any) -> Any:
    if not isinstance(values, Range):
        return optuna.distributions.CategoricalDistribution(values)
    kind = optuna.distributions.IntDistribution if values.is_whole else optuna.distributions.FloatDistribution
    return kind(values.low, values.high, log=values.is_log)

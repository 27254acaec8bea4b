"""Ranking settings by the model, when there are too many to score them all."""

from collections.abc import Callable

import numpy as np

from mxtune.search.model.surrogate import Surrogate
from mxtune.search.space import Floats, Settings, distinct_rows

FAILURE_PRICE = 0.3  # a sure failure counts as this much lost time
WORK = 30_000  # settings x launches x cases to judge at once


def ranked(
    score: Callable[[Settings], Floats], options: Settings, start: Settings, model: Surrogate, turn: int = 0
) -> Settings:
    """Options from the lowest score up. Of too many, a sample is scored, and then the neighbours of the best."""
    space = model.space
    count = min(max(WORK // (len(model.settings) * (len(space.problem.cases) + 2)), 40), 300)
    settings = options
    if len(options) > count:
        settings = np.vstack([np.roll(options, -turn * count, axis=0)[:count], near(options, start)])
        settings = distinct_rows(settings)
    scores = score(settings)
    for _ in range(3 if len(options) > count else 0):
        more = distinct_rows(np.vstack([settings, near(options, settings[scores.argmin()])]))[len(settings) :]
        if not len(more):
            break
        settings, scores = np.vstack([settings, more]), np.append(scores, score(more))
    return settings[np.argsort(scores, kind="stable")]


def near(options: Settings, setting: Settings) -> Settings:
    """The options that are at most one flag from `setting`."""
    return np.asarray(options[(options != setting).sum(axis=1) <= 1])

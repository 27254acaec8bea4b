"""Ranking settings by the model, when there are too many to score them all."""

from collections.abc import Callable

import numpy as np

from mxtune.search.model.posterior import Posterior
from mxtune.search.space import Floats, Mask, Settings, distinct_rows

FAILURE_PRICE = 0.3  # a sure failure counts as this much lost time
WORK = 30_000  # settings x launches x cases to judge at once
CLIMBS = 8  # the most steps from one neighbour to the next


def ranked(
    score: Callable[[Settings], Floats],
    options: Settings,
    allowed: Callable[[Settings], Mask],
    start: Settings,
    model: Posterior,
) -> Settings:
    """Settings from the lowest score up: the first `options`, and `allowed` neighbours of `start` and of the best."""
    space = model.space
    count = min(max(WORK // (len(model.settings) * (len(space.problem.cases) + 2)), 40), 300)

    def with_neighbours(settings: Settings, centre: Settings) -> Settings:
        near = space.neighbours(centre)
        return distinct_rows(np.vstack([settings, near[allowed(near)]]))

    settings = with_neighbours(options[:count], start)
    scores = score(settings)
    for _ in range(CLIMBS):
        settings = with_neighbours(settings, settings[scores.argmin()])
        if len(settings) == len(scores):
            break
        scores = np.append(scores, score(settings[len(scores) :]))
    return settings[np.argsort(scores, kind="stable")]

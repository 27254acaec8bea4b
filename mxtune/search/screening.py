"""Launches for a space of many switches, where the task is to find the few that act.

Each launch can tell something of every switch, if each is on in about half of the launches and no two move together.
So the next launch is the one that a linear model is least sure of, which builds a D-optimal design one row at a time.
With X the launches so far, as rows of 1 (on), -1 (off) and 0 (unset) after a constant, it is the row x that maximises

    x . (X'X + RIDGE I)^-1 . x
"""

import numpy as np

from mxtune.search.knowledge import Knowledge
from mxtune.search.space import Floats, Settings, Space, generator

RIDGE = 1.0  # the prior counts as one launch
TRIALS = 2000  # random rows to choose from
FURTHER_RISK = 0.05  # of a failure, over that of the safest row


def screened(known: Knowledge, setting: Settings) -> Settings:
    """The setting with its switches set by the design, if there are many."""
    space = known.space
    if not space.has_many_switches:
        return setting
    columns = space.switches
    rng = generator(known.problem.seed, "screening", len(known.history))
    options = np.tile(setting, (TRIALS, 1))
    for column in columns:
        options[:, column] = rng.choice(space.dimensions[column].explored, TRIALS)
    risks = known.risk(options)
    options = options[risks <= risks.min() + FURTHER_RISK]

    launched, rows = _coded(space, columns, known.worked), _coded(space, columns, options)
    inverse = np.linalg.inv(launched.T @ launched + RIDGE * np.eye(launched.shape[1]))
    return np.asarray(options[(rows @ inverse * rows).sum(axis=1).argmax()])


def _coded(space: Space, columns: list[int], settings: Settings) -> Floats:
    coded = np.ones((len(settings), 1 + len(columns)))
    for place, column in enumerate(columns, 1):
        one, other = space.dimensions[column].explored
        coded[:, place] = 1.0 * (settings[:, column] == one) - (settings[:, column] == other)
    return coded

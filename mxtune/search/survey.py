"""What can be said of a space without a launch."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mxtune.flags.flagset import FlagSet
from mxtune.search.problem import Problem
from mxtune.search.space import LAYOUT_FLAGS, RULED_FLAGS, Space, distinct_rows, entries


@dataclass(frozen=True, kw_only=True)
class SpaceSurvey:
    """The varied flags that can matter for a workload, those that cannot, and the counts of settings."""

    matter: tuple[str, ...]
    inert: tuple[str, ...]
    settings: int
    distinct: int


def probe_sets(problem: Problem) -> list[FlagSet]:
    """A few sets of changes that between them hold every value that a launch could have."""
    space = Space(problem)
    space.check()
    pool = space.pool
    unseen = pool != space.home
    sets = []
    while unseen.any():
        setting = pool[unseen.sum(axis=1).argmax()]
        unseen &= pool != setting
        sets.append(space.changes(setting))
    return sets


def survey(problem: Problem) -> SpaceSurvey:
    """What the sharding rule says of a space, without a launch. Premap under "auto" is not counted."""
    space = Space(problem)
    space.check()
    packed = {name for pack in problem.packs for name in pack.changes(problem.baseline)}
    ruled = {name: each for name, each in entries(problem).items() if name in RULED_FLAGS and name not in packed}
    five = Space(replace(problem, space=ruled, packs=()))
    signatures = np.unique(five.signatures(five.pool), return_inverse=True)[1]
    inert = [name for name in LAYOUT_FLAGS if name in five.columns and not _tells_apart(five, name, signatures)]
    others = math.prod(
        len(values) for columns, values in space.factors if space.dimensions[columns[0]].name not in ruled
    )
    return SpaceSurvey(
        matter=tuple(name for name in entries(problem) if name not in inert),
        inert=tuple(inert),
        settings=len(five.pool) * others,
        distinct=(int(signatures.max()) + 1) * others,
    )


def _tells_apart(space: Space, name: str, signatures: NDArray[np.intp]) -> bool:
    """Whether two settings that differ in this flag alone have different signatures."""
    rest = np.delete(space.pool, space.columns[name], axis=1)
    return len(distinct_rows(np.column_stack([rest, signatures]))) > len(distinct_rows(rest))

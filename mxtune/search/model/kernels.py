"""The ways in which a case's log time may depend on a setting. Each way is a term, with a covariance.

The sharding rule gives a case's pieces and DMA reads. On a CPU the runtime only merges reads, but its guide says that
it splits them too, so *splits* counts the reads that there would be then.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mxtune.flags.table import CHUNK_SIZE, DMA_SIZE, FLAGS, PREMAP
from mxtune.search.model.prior import RAW, RULE_SIZES
from mxtune.search.space import RULED_FLAGS, Dimension, Floats, Settings, Space

SMOOTH, ROUGH = 3.0, 0.8  # how many doublings of a flag it takes for its effect to change
LONG, SHORT = 4.0, 1.3  # the same, for counts of pieces, reads and splits
BOWL = 0.55  # a smooth term is expected to curve upwards, by this much of its size over its length
END_DECAY = 0.6  # how fast the cost of too many reads, or of too few, falls with each doubling away from that end

_BOWLS = [list(RULE_SIZES).index(name) for name in ("pieces", "reads", "splits")]
_ENDS = list(RULE_SIZES).index("splits, at either end")


@dataclass(frozen=True)
class Features:
    settings: Settings
    counts: Floats  # log2 of pieces, reads and splits: (3, case, setting)
    ends: Floats  # how near the splits are to their most, and to their fewest: (case, setting, 2)
    bowls: Floats  # (row, term, setting)

    def expected(self, variances: Floats) -> Floats:
        """Each case's log time before any launch, but for its level: (case, setting)."""
        parts = (np.sqrt(variances[:, None, : self.bowls.shape[1]]) @ self.bowls)[:, 0]
        return np.asarray(parts[:-1] + parts[-1])

    def uneven_variance(self, variances: Floats) -> Floats:
        """The part of the prior variance that is not the same for every setting: (row, setting)."""
        nearness = (self.ends**2).sum(axis=2)
        return np.asarray(variances[:, _ENDS, None] * np.vstack([nearness, np.zeros(len(self.settings))]))


class Kernels:
    """The terms for a space."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._tables = [(_table(each, _matern, SMOOTH), _table(each, bell, ROUGH)) for each in space.dimensions]
        self._bowls = [_bowl(each) for each in space.dimensions]
        self._listed = [column for name, column in space.columns.items() if name not in RULED_FLAGS]
        counts = self._counts(space.pool[:100])
        self._fewest, self._most = counts.min(axis=2, keepdims=True), counts.max(axis=2, keepdims=True)

    def features(self, settings: Settings) -> Features:
        counts = self._counts(settings)
        bowls = np.zeros((counts.shape[1] + 1, RAW.start + 3 * len(self._bowls), len(settings)))
        bowls[:-1, _BOWLS] = BOWL * ((counts - (self._fewest + self._most) / 2) / LONG).transpose(1, 0, 2) ** 2
        for column, bowl in enumerate(self._bowls):
            bowls[:, RAW.start + 3 * column] = bowl[settings[:, column]]
        from_ends = np.stack([self._most[2] - counts[2], counts[2] - self._fewest[2]], axis=-1)
        return Features(settings, counts, np.exp(-END_DECAY * np.maximum(from_ends, 0)), bowls)

    def raw(self, left: Features, right: Features) -> Floats:
        """Three terms for each dimension, the same for every case: (term, left, right)."""
        terms = np.ones((len(self._tables), 3, len(left.settings), len(right.settings)))
        for column, tables in enumerate(self._tables):
            for kind, table in enumerate(tables):
                terms[column, kind] = table[:, right.settings[:, column]][left.settings[:, column]]
        smooth = terms[:, 0]
        terms[:, 2] = smooth * (smooth.sum(axis=0) - smooth) / max(len(smooth) - 1, 1)
        if len(smooth) == 1:
            terms[:, 2] = smooth
        return terms.reshape(-1, *terms.shape[2:])

    def rule(self, left: Features, right: Features, raw: Floats, cases: NDArray[np.intp]) -> Iterator[Floats]:
        """The terms of `RULE_SIZES`, in order, each as (case, left, right)."""
        apart = np.abs(left.counts[:, cases, :, None] - right.counts[:, cases, None, :])
        pieces, reads, splits = (_matern(each / LONG) for each in apart)
        yield pieces
        yield bell(apart[0] / SHORT)
        yield reads
        yield bell(apart[1] / SHORT)
        yield splits
        yield left.ends[cases] @ right.ends[cases].transpose(0, 2, 1)
        pieces = pieces * pieces
        yield pieces * reads * reads
        dma = self._space.columns.get(DMA_SIZE.name)
        yield pieces if dma is None else pieces * raw[3 * dma]
        yield pieces * raw[[3 * column for column in self._listed]].mean(axis=0) if self._listed else pieces

    def _counts(self, settings: Settings) -> Floats:
        cases = self._space.problem.cases
        pieces, reads = np.array([self._space.layouts(case, settings)[:, :2] for case in cases]).transpose(2, 0, 1)
        splits = np.array([[case.bytes] for case in cases]) / np.maximum(self._space.sizes(DMA_SIZE.name, settings), 1)
        return np.asarray(np.log2([pieces, reads, np.maximum(splits, 1)]))


def bell(distance: Floats) -> Floats:
    return np.exp(-0.5 * distance * distance)


def _matern(distance: Floats) -> Floats:
    """Matern's 5/2. Unlike the bell it allows a knee, as where one stage of a pipeline takes over from another."""
    scaled = 5**0.5 * distance
    return np.asarray(np.exp(-scaled) * (1 + scaled * (1 + scaled / 3)))


def _positions(dimension: Dimension) -> Floats:
    """Where ordered values lie, in doublings. Numbers that are not all positive lie evenly, by rank."""
    numbers = np.array([value for value in dimension.values if value is not None], dtype=float)
    if dimension.name in FLAGS and numbers.max() > 0:
        usual = numbers[numbers > 0]
        zero = 4 * usual.max() if dimension.name == CHUNK_SIZE.name else usual.min() / 2  # no chunks: one large one
        return np.log2(np.where(numbers > 0, numbers, zero))
    places = np.log2(numbers) if numbers.min() > 0 else np.arange(len(numbers), dtype=float)
    # Nothing says how fast an unknown flag acts, so its list is taken to span some change, but not very many.
    span = float(np.ptp(places))
    return places * min(max(span, 1.5 * SMOOTH), 3 * SMOOTH) / span if span else places


def _bowl(dimension: Dimension) -> Floats:
    """A flag's expected effect, per unit of its size: too little and too much both cost, but more premap never does."""
    bowl = np.zeros(len(dimension.values))
    if dimension.ordered:
        places = _positions(dimension)
        middle = (places.min() + places.max()) / 2
        bowl[: len(places)] = (
            places == places.min() if dimension.name == PREMAP.name else ((places - middle) / SMOOTH) ** 2
        )
    return BOWL * bowl


def _table(dimension: Dimension, correlation: Callable[[Floats], Floats], length: float) -> Floats:
    """The correlation between a flag's values."""
    known = [index for index, value in enumerate(dimension.values) if value is not None]
    table = np.eye(len(dimension.values))
    if dimension.ordered:
        places = _positions(dimension)
        table[np.ix_(known, known)] = correlation(np.abs(places[:, None] - places) / length)
    if dimension.values[dimension.home] is None and len(known) > 1:
        # Unset, the flag probably has one of the listed values, but which is not known.
        table[dimension.home, known] = table[known, dimension.home] = table[np.ix_(known, known)].mean(axis=0)
    return table

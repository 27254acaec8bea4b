"""The setting that is most worth a launch, by the model."""

import numpy as np

from mxtune.flags.table import PREMAP
from mxtune.search.knowledge import Knowledge
from mxtune.search.model.kernels import bell
from mxtune.search.model.surrogate import Surrogate
from mxtune.search.ranking import FAILURE_PRICE, near, ranked
from mxtune.search.space import CUTTING_FLAGS, LAYOUT_FLAGS, Floats, Settings, generator

OPTIMISM = 2.0  # a setting is promising if its time may be low, this many deviations under its mean
PROBE_RISK = 0.02  # the further chance of a failure that a test of the rule may take
REPEAT_WORTH = 0.01  # a setting is launched again only while a rival may beat the best by this much
SHORTLIST, DRAWS = 50, 32  # promising settings weighed for a launch, and imagined outcomes of each
WEIGHED = 1000  # with many cases the shortlist is shorter, so that it has about this many timings


def next_setting(known: Knowledge) -> Settings | None:
    """Of the promising settings that differ from all so far in more than name, the one that would teach most."""
    space, model = known.space, known.model
    pool = space.pool[known.fed(space.pool)]
    pool = pool[known.risk(pool) < 0.9]
    if not len(pool):
        return None
    if model is None:  # nothing to vary, or no launch to learn from yet: then the safest and plainest setting
        safest = np.argmin(known.risk(pool) + 0.01 * (pool != space.home).sum(axis=1))
        return None if len(known.worked) else np.asarray(pool[safest])

    best = model.settings[model.total_log(model.settings).argmin()]
    fresh = pool[~np.isin(known.signatures(pool), known.signatures(known.worked))]
    if not len(fresh):
        return _repeat(known, model, best)

    def bound(settings: Settings) -> Floats:
        mean, deviation = model.against(settings, best)
        lowest = mean - OPTIMISM * deviation
        return np.asarray(lowest + np.abs(lowest) * known.risk(settings))

    shortlist = ranked(bound, fresh, best, model, turn=len(known.history))
    shortlist = shortlist[: max(min(SHORTLIST, WEIGHED // len(known.problem.cases)), 10)]
    return _probing(known, shortlist[np.argmax(_worth(known, model, shortlist, pool, best))], pool)


def _probing(known: Knowledge, setting: Settings, pool: Settings) -> Settings:
    """The same setting in all but name, with the values least like those tried. That tests the rule for nothing."""
    for name, column in known.space.columns.items():
        if name not in CUTTING_FLAGS:
            continue
        line = pool[np.delete(pool == setting, column, axis=1).all(axis=1)]
        alike = known.signatures(line) == known.signatures(setting[None])
        line = line[alike & (known.risk(line) <= known.risk(setting[None]) + PROBE_RISK)]
        crowding = bell((line[:, column, None] - known.worked[:, column]).astype(float)).sum(axis=1)
        setting = line[crowding.argmin()]
    return setting


def _worth(known: Knowledge, model: Surrogate, shortlist: Settings, pool: Settings, best: Settings) -> Floats:
    """The knowledge gradient: by how much a launch of each setting is expected to improve the final answer."""
    rivals = np.vstack([best, shortlist, near(pool, best)[:SHORTLIST]])
    means, lessons = model.lessons(rivals)
    launched = slice(1, 1 + len(shortlist))
    draws = generator(known.problem.seed, "draws", len(known.history)).normal(size=(lessons.shape[2], DRAWS))
    moves = lessons[launched] @ np.hstack([draws, -draws])
    # A launch that works also clears its own values of blame for earlier failures.
    risk = known.risk(rivals)
    after = means + FAILURE_PRICE * np.maximum(risk - risk[launched, None], 0)
    worth = (means + FAILURE_PRICE * risk).min() - (after[:, :, None] + moves).min(axis=1).mean(axis=1)
    return np.asarray(worth * (1 - risk[launched]) ** 2)


def _repeat(known: Knowledge, model: Surrogate, best: Settings) -> Settings | None:
    """Once every setting has run, one to run again, if noise hides the answer and the rule cannot supply it."""
    space = known.space
    if all(case.op for case in known.problem.cases) and set(space.columns) <= {*LAYOUT_FLAGS, PREMAP.name}:
        return None
    mean, deviation = model.against(model.settings, best)
    if (bounds := mean - OPTIMISM * deviation).min() > -REPEAT_WORTH:
        return None
    pair = (model.settings[bounds.argmin()], best)
    return min(pair, key=lambda setting: int((model.settings == setting).all(axis=1).sum()))

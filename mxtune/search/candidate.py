"""The setting to put forward for confirmation."""

from functools import cache

import numpy as np

from mxtune.flags.table import PREMAP
from mxtune.search.knowledge import Knowledge
from mxtune.search.model.surrogate import Surrogate
from mxtune.search.ranking import FAILURE_PRICE, ranked
from mxtune.search.space import CUTTING_FLAGS, Floats, Mask, Settings, distinct_rows
from mxtune.workload import step_seconds

CAUTION = 0.1  # the candidate is judged this many deviations above its mean
FLAG_PRICE = 0.002  # what a change of one flag must save, as a share of the time
# A saving is believed if it is so many deviations, or else so large a share of the time.
FLAG_PROOF = (0.3, 0.012)
IDLE_PROOF = (1.0, 0.02)  # for a change that does nothing, by the sharding rule
LEAST_GAIN, SURENESS = 0.01, 0.4  # the whole candidate must save this share, and so many deviations
COLDEST = 1.35  # a cold start is seldom slower than by this factor


def candidate_setting(known: Knowledge) -> Settings:
    """The setting that the model expects to be fastest, with every change that does not earn its place undone."""
    space, model = known.space, known.model
    options = distinct_rows(np.vstack([space.home, known.worked, space.neighbours(space.home), space.pool]))
    options = options[_may_recommend(known, options)]
    if not len(options):
        return space.home
    plainest = options[np.argmin((options != space.home).sum(axis=1))]
    if model is None:
        return np.asarray(plainest)
    seen_best = model.settings[model.total_log(model.settings).argmin()]

    def cost(settings: Settings) -> Floats:
        mean, deviation = model.against(settings, seen_best)
        changed = (settings != space.home).sum(axis=1)
        return np.asarray(mean + CAUTION * deviation + FLAG_PRICE * changed + FAILURE_PRICE * known.risk(settings))

    best = _pruned(known, model, ranked(cost, options, seen_best, model)[0])
    mean, deviation = model.against(plainest[None], best)
    if _worth_confirming(model, mean[0], deviation[0]):
        return best
    return _rival_of_slow_baseline(known, model) if (plainest == space.home).all() else np.asarray(plainest)


def _rival_of_slow_baseline(known: Knowledge, model: Surrogate) -> Settings:
    """The baseline, unless it ran far slower than the rest. Whether that was a cold start, fresh launches can tell."""
    home = known.space.home
    times = np.array([step_seconds(known.problem.cases, known.history[each].seconds or {}) for each in known.numbers])
    at_home = (known.worked == home).all(axis=1)
    if not at_home.any() or at_home.all() or (slow := times[at_home].min() / COLDEST) <= np.median(times[~at_home]):
        return home
    if not len(rivals := known.worked[(times < slow) & _may_recommend(known, known.worked)]):
        return home
    return np.asarray(rivals[np.argmin(model.total_log(rivals) + FLAG_PRICE * (rivals != home).sum(axis=1))])


def _worth_confirming(model: Surrogate, gain: float, deviation: float) -> bool:
    """The model's gain assumes that flags act, so it counts only by the chance that they do."""
    return gain > max(LEAST_GAIN, SURENESS * deviation) and gain * model.chance_of_effects() > LEAST_GAIN


def _may_recommend(known: Knowledge, settings: Settings) -> Mask:
    space = known.space
    mask = space.harmless(settings) & known.fed(settings) & (known.risk(settings) < 0.5)
    if not known.problem.own_job:  # a benchmark holds less in flight than a job, so it cannot justify a smaller pool
        mask &= space.sizes(PREMAP.name, settings) >= known.problem.baseline.size(PREMAP, known.problem.libtpu)
    return np.asarray(mask)


def _pruned(known: Knowledge, model: Surrogate, setting: Settings) -> Settings:
    """Undo the least useful change, again and again, while that costs next to nothing."""
    chance_of_effect = cache(model.chance_of_effect)
    while True:
        simpler = _simpler(known, setting)
        if not len(simpler := simpler[_may_recommend(known, simpler) & (known.risk(simpler) < 0.1)]):
            return setting
        loss, deviation = model.against(simpler, setting)
        idle = known.signatures(simpler) == known.signatures(setting[None])
        for row, column in enumerate((simpler != setting).argmax(axis=1)):
            name = known.space.dimensions[column].name
            if loss[row] > 0 and name != PREMAP.name and (idle[row] or name not in CUTTING_FLAGS):
                loss[row] *= chance_of_effect(name)  # or the model's expectations alone could earn a flag its place
        deviations, share = np.where(idle[:, None], IDLE_PROOF, FLAG_PROOF).T
        excess = loss - np.maximum(FLAG_PRICE, np.minimum(deviations * deviation, share))
        if excess.min() > 0:
            return setting
        setting = simpler[excess.argmin()]


def _simpler(known: Knowledge, setting: Settings) -> Settings:
    """The setting with one flag back at the baseline's value, or with a smaller raise of premap that has run."""
    space = known.space
    simpler = np.where(np.eye(len(setting), dtype=bool), space.home, setting)[setting != space.home]
    if (column := space.columns.get(PREMAP.name)) is not None:
        sizes = np.unique(known.worked[:, column])
        sizes = sizes[(space.home[column] < sizes) & (sizes < setting[column])]
        smaller = np.tile(setting, (len(sizes), 1))
        smaller[:, column] = sizes
        simpler = np.vstack([simpler, smaller])
    return np.asarray(simpler)

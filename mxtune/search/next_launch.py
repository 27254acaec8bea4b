"""The setting that is most worth a launch.

Known winners come first. Most launches then go by the knowledge gradient (Frazier, Powell and Dayanik, 2009):

    worth(x) = the least expected time now - the expected least expected time, once x has been launched

The last launches may instead settle a doubt: whether the baseline is truly slow, or which changes matter.
"""

import numpy as np

from mxtune.flags.table import PREMAP
from mxtune.search.candidate import HELPS, LEAST_GAIN, candidate_setting, fastest_setting, may_recommend, pruned, undone
from mxtune.search.knowledge import Knowledge
from mxtune.search.leads import lead_settings
from mxtune.search.model.kernels import bell
from mxtune.search.model.posterior import Posterior
from mxtune.search.ranking import FAILURE_PRICE, ranked
from mxtune.search.screening import screened
from mxtune.search.space import (
    CUTTING_FLAGS,
    LAYOUT_FLAGS,
    RULED_FLAGS,
    Floats,
    Mask,
    Settings,
    distinct_rows,
    generator,
)
from mxtune.workload import step_seconds

LATE = 0.7  # the share of the budget after which doubts come first
OPTIMISM = 2.0  # a setting is promising if its time may be low, this many deviations under its mean
PROBE_RISK = 0.02  # the further chance of a failure that a test of the rule may take
REPEAT_WORTH = 0.01  # a setting is launched again only while a rival may beat the best by this much
SHORTLIST = 50  # promising settings that are weighed for a launch
DRAWS = 32  # imagined outcomes of each
WEIGHED = 1000  # with many cases the shortlist is shorter, so that it has about this many timings
SURE = 0.95  # a change that helps, or does not, with this chance needs no more launches


def next_setting(known: Knowledge) -> Settings | None:
    """None when no launch is worth making."""
    space = known.space
    pool = space.pool[_may_launch(known, space.pool)]
    if not len(pool):
        return None
    if known.model is None:  # nothing to vary, or no launch to learn from yet: then the safest and plainest setting
        safest = np.argmin(known.risk(pool) + 0.01 * (pool != space.home).sum(axis=1))
        return None if len(known.worked) else np.asarray(pool[safest])

    leads = np.array(lead_settings(space))
    leads = leads[_is_fresh(known, leads)]
    if len(leads) and len(known.history) < LATE * known.problem.launches:
        return np.asarray(leads[0])

    fresh = pool[_is_fresh(known, pool)]
    if not len(fresh) or len(known.history) >= LATE * known.problem.launches:
        for doubt in (_rechecking, _settling):
            setting = doubt(known)
            if setting is not None:
                return setting

    model = known.model.likeliest
    if not len(fresh):
        return _repeat(known, model)
    return screened(known, _probing(known, _most_instructive(known, model, fresh)))


def _may_launch(known: Knowledge, settings: Settings) -> Mask:
    return np.asarray(known.space.launchable(settings) & known.fed(settings) & (known.risk(settings) < 0.9))


def _is_fresh(known: Knowledge, settings: Settings) -> Mask:
    """Whether each may be launched, and differs from all so far in more than name."""
    return _may_launch(known, settings) & ~np.isin(known.signatures(settings), known.signatures(known.worked))


def _rechecking(known: Knowledge) -> Settings | None:
    """Where every launch but the baseline's is faster, only more launches can tell a cold start from a gain.

    The baseline runs a second time. If it is slow again and yet no candidate follows, it and its best rival take turns.
    """
    home = known.space.home
    at_home = (known.worked == home).all(axis=1)
    if at_home.all() or not at_home.any() or known.risk(home[None])[0] > 0.5:
        return None
    seconds = [known.history[number].seconds or {} for number in known.numbers]
    times = np.array([step_seconds(known.problem.cases, each) for each in seconds])
    if times[at_home].min() <= times[~at_home].max():
        return None
    if at_home.sum() == 1:
        return home
    if (candidate_setting(known) != home).any():
        return None
    return _less_launched(known, known.worked[times.argmin()], home)


def _less_launched(known: Knowledge, one: Settings, other: Settings) -> Settings:
    counts = [(known.worked == setting).all(axis=1).sum() for setting in (one, other)]
    return one if counts[0] <= counts[1] else other


def _settling(known: Knowledge) -> Settings | None:
    """The launch that best tells which members of a pack matter, or what an unset switch's default is.

    It is the fastest setting with some doubtful moves made: those on whose joint effect the hypotheses disagree most.
    That about halves the suspects each time. The last goes to the pared pack itself, which must have run to be kept.
    """
    space = known.space
    listed = np.array([name not in RULED_FLAGS for name in space.columns])
    has_unset_switch = any(each.home not in each.explored for each in space.dimensions)
    seeks_defaults = has_unset_switch and not space.has_many_switches  # many need every launch for the screening
    if known.model is None or not (space.packs or seeks_defaults):
        return None
    model = known.model.averaged
    best = fastest_setting(known, model)
    moves = distinct_rows(np.vstack([best, undone(space.home, best), space.neighbours(best)]))[1:]
    moves = moves[((moves != best) <= listed).all(axis=1)]
    _, slower = model.losses(moves, best, HELPS)
    _, not_faster = model.losses(moves, best, -HELPS)
    is_undoing = (moves != space.home).sum(axis=1) < (best != space.home).sum()
    doubtful = moves[(not_faster < SURE) | (is_undoing & (slower > 1 - SURE) & (slower < SURE))]

    is_last = len(known.history) + 1 >= known.problem.launches
    if space.packs and (is_last or not len(doubtful)):
        pared = pruned(known, model, best, untried_parts=True)
        if not may_recommend(known, pared[None])[0]:
            return pared
    if not len(doubtful):
        return None
    rng = generator(known.problem.seed, "settling", len(known.history))
    options = np.tile(best, (SHORTLIST, 1))
    for move in doubtful:
        is_made = (rng.random((SHORTLIST, 1)) < 0.5) & (move != best)
        options = np.where(is_made, move, options)
    options = options[may_recommend(known, options, untried_parts=True)]
    is_new = ~(options[:, None] == known.worked).all(axis=2).any(axis=1)
    if space.packs and is_new.any():  # members may need each other, which no repeat of a part would show
        options = options[is_new]
    return np.asarray(options[model.against(options, best)[1].argmax()]) if len(options) else None


def _most_instructive(known: Knowledge, model: Posterior, fresh: Settings) -> Settings:
    """Of the promising settings, the one with the highest knowledge gradient."""
    best = model.settings[model.total_log(model.settings).argmin()]

    def bound(settings: Settings) -> Floats:
        mean, deviation = model.against(settings, best)
        lowest = mean - OPTIMISM * deviation
        return np.asarray(lowest + np.abs(lowest) * known.risk(settings))

    rng = generator(known.problem.seed, "draws", len(known.history))
    shortlist = ranked(bound, rng.permutation(fresh), lambda settings: _is_fresh(known, settings), best, model)
    shortlist = shortlist[: max(min(SHORTLIST, WEIGHED // len(known.problem.cases)), 10)]

    near = known.space.neighbours(best)
    rivals = np.vstack([best, shortlist, near[_may_launch(known, near)][:SHORTLIST]])
    means, lessons = model.lessons(rivals)
    launched = slice(1, 1 + len(shortlist))
    draws = rng.normal(size=(lessons.shape[2], DRAWS))
    moves = lessons[launched] @ np.hstack([draws, -draws])
    # A launch that works also clears its own values of blame for earlier failures.
    risk = known.risk(rivals)
    after = means + FAILURE_PRICE * np.maximum(risk - risk[launched, None], 0)
    worth = (means + FAILURE_PRICE * risk).min() - (after[:, :, None] + moves).min(axis=1).mean(axis=1)
    return np.asarray(shortlist[np.argmax(worth * (1 - risk[launched]) ** 2)])


def _probing(known: Knowledge, setting: Settings) -> Settings:
    """The same setting in all but name, with the values least like those tried. That tests the rule for nothing."""
    for columns, values in known.space.factors:
        column = columns[0]
        if len(columns) > 1 or known.space.dimensions[column].name not in CUTTING_FLAGS:
            continue
        line = np.tile(setting, (len(values), 1))
        line[:, columns] = values
        alike = known.signatures(line) == known.signatures(setting[None])
        as_safe = known.risk(line) <= known.risk(setting[None]) + PROBE_RISK
        line = line[alike & as_safe & _may_launch(known, line)]
        crowding = bell((line[:, column, None] - known.worked[:, column]).astype(float)).sum(axis=1)
        setting = line[crowding.argmin()]
    return setting


def _repeat(known: Knowledge, model: Posterior) -> Settings | None:
    """Once every setting has run, one to run again, if noise hides the answer and the rule cannot supply it."""
    if all(case.op for case in known.problem.cases) and set(known.space.columns) <= {*LAYOUT_FLAGS, PREMAP.name}:
        return None
    best = known.worked[model.total_log(known.worked).argmin()]
    home = known.space.home
    if known.model is not None and (known.worked == home).all(axis=1).any():
        _, chance = known.model.averaged.losses(home[None], best, LEAST_GAIN)
        if 1 - SURE < chance[0] < SURE:
            return _less_launched(known, best, home)
    mean, deviation = model.against(known.worked, best)
    bounds = mean - OPTIMISM * deviation
    if bounds.min() > -REPEAT_WORTH:
        return None
    return _less_launched(known, known.worked[bounds.argmin()], best)

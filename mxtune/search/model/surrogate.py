"""Each case's time under any setting, with what a launch does to all its cases at once taken out."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from mxtune.search.model.fit import Fit, Fitter
from mxtune.search.model.kernels import Features, Kernels, bell
from mxtune.search.model.prior import DISTURBANCES, NOISE, RAW, RULE, Prior, make_prior
from mxtune.search.model.solution import CONSTANT, LEAST_NOISE, Solution, next_tails, with_noise
from mxtune.search.problem import Observation
from mxtune.search.space import LAYOUT_FLAGS, Floats, Settings, Space

DRIFT_LAUNCHES = 8
COLD_DELAY = 0.07  # the expected delay of the first launch on a set of hosts
# The work grows as cases times launches cubed. For one case, so many launches are modelled, and the sizes fitted to
# so many; for 50 cases, about a quarter of that.
MODEL_LIMIT, FIT_LIMIT = 240, 90
BATCH = 8000  # numbers in one array
DOUBTED = 0.025  # a raw effect this large, where the rule allows none, discredits the rule for that flag
FLAG_ODDS = 3.0  # the log odds that a flag acts. They are high, since an effect on all cases alike can pass for noise
RULE_ODDS, RULE_TRIAL = 2.0, 5  # the log odds that the sharding rule holds, and the launches before it is judged
PLENTY = 1000  # so many timings outweigh any prior, and a second is not worth fitting


class Surrogate:
    """The model of the launches of `history` with these `numbers`, which ran `settings`.

    Predictions leave out noise, drift and cold starts. `unruled` names the cases whose profiles disagreed with the
    sharding rule. The timings may disagree too: `doubted` names the flags that act as the rule does not allow, and
    `rule_fails` says that the raw flags explain all cases better than the rule does.
    """

    def __init__(
        self,
        space: Space,
        settings: Settings,
        history: Sequence[Observation],
        numbers: Sequence[int],
        unruled: Collection[str] = (),
    ) -> None:
        cases = space.problem.cases
        used = _thinned(len(numbers), MODEL_LIMIT, len(cases))
        numbers = [numbers[place] for place in used]
        self.space, self.settings = space, settings[used]
        self._kernels = kernels = Kernels(space)
        self._seen = kernels.features(self.settings)
        self._calls = np.array([case.calls for case in cases], dtype=float)

        launches = [history[number] for number in numbers]
        seconds = [[each.seconds[case.name] for each in launches if each.seconds] for case in cases]
        cold = np.array([number == 0 or history[number].hosts != history[number - 1].hosts for number in numbers])
        logs = np.log(np.clip(seconds, 1e-12, 1e12)) - COLD_DELAY * cold
        self._levels = np.median(logs, axis=1)
        logs -= self._levels[:, None]
        disturbances = _disturbances(np.array(numbers), cold, np.array([each.hosts for each in launches]))

        fitted = _thinned(len(numbers), FIT_LIMIT, len(cases))
        self._fitter = Fitter(
            kernels, kernels.features(self.settings[fitted]), logs[:, fitted], disturbances[:, fitted][:, :, fitted]
        )
        self._fit = ruled = self._fitter.fit(make_prior(space, unruled))
        described = {case.name for case in cases if case.op}
        if RULE_TRIAL <= len(numbers) <= PLENTY / len(cases) and not described <= set(unruled):
            raw = self._fitter.fit(make_prior(space, described))
            self._fit = raw if raw.score > ruled.score + RULE_ODDS else ruled
        self.doubted, self.rule_fails = _doubted(space, ruled), self._fit is not ruled
        self._variances = self._fit.variances
        self._solution = self._solve(logs, disturbances, fitted)

    def case_logs(self, settings: Settings) -> Floats:
        """Each case's expected log seconds: (case, setting)."""
        features = self._kernels.features(settings)
        return self._means(features, self._covariance(features, self._seen))

    def total_log(self, settings: Settings) -> Floats:
        """The log of the objective."""
        return np.asarray(np.log(self._calls @ np.exp(self.case_logs(settings))))

    def against(self, settings: Settings, reference: Settings) -> tuple[Floats, Floats]:
        """The mean and deviation of the log of each setting's objective over the reference's."""
        logs, cross, own = self._differences(settings, reference)
        times = self._calls[:, None] * np.exp(logs)
        shares = np.append(times[:, 0] / times[:, 0].sum(), 1.0)
        loads = shares[:-1, None, None] * cross[:-1] + cross[-1]
        solved = loads @ self._solution.inverses
        summed = solved.sum(axis=0)
        explained = (solved * loads).sum(axis=(0, 2)) - (summed @ self._solution.coupling * summed).sum(axis=1)
        totals = np.log(times.sum(axis=0))
        return totals[1:] - totals[0], np.sqrt(np.maximum(shares**2 @ own - explained, 0))

    def cases_against(self, settings: Settings, reference: Settings) -> tuple[Floats, Floats]:
        """The same for each case's own time: (case, setting)."""
        logs, cross, own = self._differences(settings, reference)
        inverses, coupling = self._solution.inverses, self._solution.coupling
        solved, shared = cross[:-1] @ inverses, cross[-1] @ inverses.sum(axis=0)
        explained = (solved * (cross[:-1] + 2 * cross[-1])).sum(axis=2) + (shared * cross[-1]).sum(axis=1)
        explained -= ((solved + shared) @ coupling * (solved + shared)).sum(axis=2)
        return logs[:, 1:] - logs[:, :1], np.sqrt(np.maximum(own[:-1] + own[-1] - explained, 0))

    def lessons(self, settings: Settings) -> tuple[Floats, Floats]:
        """Each setting's expected log objective, and how a launch of each would move that, against the first's.

        The move is the second array, (launched, moved, case), times one standard normal draw for each case.
        """
        features = self._kernels.features(settings)
        cross, among = self._covariance(features, self._seen), self._covariance(features, features)
        inverses, coupling = self._solution.inverses, self._solution.coupling
        times = self._calls[:, None] * np.exp(self._means(features, cross))
        shares = (times[:, 0] / times[:, 0].sum())[:, None, None]
        own, shared = cross[:-1] + CONSTANT, cross[-1]

        # The posterior covariance of each objective with the timings that each launch would give...
        solved = (shares * cross[:-1] + shared) @ inverses
        solved -= solved.sum(axis=0) @ coupling @ inverses
        joint = shares * among[:-1] + among[-1] - own @ solved.transpose(0, 2, 1) - shared @ solved.sum(axis=0).T
        # ...and of those timings with each other.
        own_solved, shared_solved = own @ inverses, shared @ inverses.sum(axis=0)
        both = (own_solved + shared_solved).transpose(1, 0, 2)
        mixed = (own_solved * shared).sum(axis=2).T
        prior = np.einsum("rmm->rm", among) + self._variances[:, NOISE, None] + LEAST_NOISE**2
        spread = both @ coupling @ both.transpose(0, 2, 1) - mixed[:, :, None] - mixed[:, None, :]
        spread += (prior[-1] - (shared_solved * shared).sum(axis=1))[:, None, None]
        spread += (prior[:-1] + CONSTANT - (own_solved * own).sum(axis=2)).T[:, :, None] * np.eye(len(times))
        joint = (joint - joint[:, :, :1]).transpose(1, 0, 2)
        return np.log(times.sum(axis=0)), (np.linalg.inv(np.linalg.cholesky(spread)) @ joint).transpose(0, 2, 1)

    def chance_of_effects(self) -> float:
        """The chance that any flag does anything, from even odds before the first launch."""
        return self._chance_against(self._fit.prior.without_effects(), odds=0)

    def chance_of_effect(self, name: str) -> float:
        """The chance that one flag does anything but change the pieces."""
        return self._chance_against(self._fit.prior.without_flag(name, self.space.columns[name]), FLAG_ODDS)

    def _chance_against(self, other: Prior, odds: float) -> float:
        return float(1 + np.tanh((odds + self._fit.likelihood - self._fitter.fit(other).likelihood) / 2)) / 2

    def _means(self, features: Features, covariance: Floats) -> Floats:
        parts = np.einsum("rmn,rn->rm", covariance, self._solution.weights)
        constants = self._solution.weights[:-1].sum(axis=1)
        return np.asarray(
            (self._levels + constants)[:, None] + parts[:-1] + parts[-1] + features.expected(self._variances)
        )

    def _differences(self, settings: Settings, reference: Settings) -> tuple[Floats, Floats, Floats]:
        """Means with the reference's first; each difference's covariance with the launches; its prior variance."""
        features = self._kernels.features(np.vstack([reference, settings]))
        cross = self._covariance(features, self._seen)
        near = self._covariance(features, self._kernels.features(reference[None]))[:, :, 0]
        apart = features.uneven_variance(self._variances) - 2 * near
        return self._means(features, cross), cross[:, 1:] - cross[:, :1], apart[:, 1:] - apart[:, :1]

    def _covariance(self, left: Features, right: Features) -> Floats:
        """Of the flags' effects: (row, left, right)."""
        raw = self._kernels.raw(left, right)
        total = np.tensordot(self._variances[:, RAW], raw, axes=1)
        for cases in self._batches(total[0].size):
            terms = self._kernels.rule(left, right, raw, cases)
            for variances, term in zip(self._variances[cases, RULE].T, terms, strict=True):
                total[cases] += variances[:, None, None] * term
        return total

    def _batches(self, size: int) -> list[NDArray[np.intp]]:
        """The cases that have terms of the rule, in batches whose arrays stay in the processor's cache."""
        ruled = np.flatnonzero(self._variances[:, RULE].any(axis=1))
        return np.array_split(ruled, min(len(ruled), 1 + len(ruled) * size // BATCH)) if len(ruled) else []

    def _solve(self, logs: Floats, disturbances: Floats, fitted: NDArray[np.intp]) -> Solution:
        noise, tails = self._variances[:, NOISE, None], np.ones((len(logs) + 1, len(self.settings)))
        tails[:, fitted] = self._fit.tails
        covariances = self._covariance(self._seen, self._seen)
        covariances += np.tensordot(self._variances[:, DISTURBANCES], disturbances, axes=1)
        logs = logs - self._seen.expected(self._variances)
        solution = Solution.of(with_noise(covariances, noise * tails), logs)
        if len(self.settings) > len(fitted):  # there may be outliers beyond the fit
            tails = next_tails(solution.weights, np.zeros_like(tails), noise, tails)
            solution = Solution.of(with_noise(covariances, noise * tails), logs)
        return solution


def _disturbances(numbers: NDArray[np.int64], cold: NDArray[np.bool_], hosts: NDArray[np.int64]) -> Floats:
    """The covariances between launches of drift, of a cold start and of a set of hosts."""
    drift = bell((numbers[:, None] - numbers) / DRIFT_LAUNCHES)
    return np.array([drift, np.diag(cold), (hosts[:, None] == hosts) * (np.ptp(hosts) > 0)], dtype=float)


def _doubted(space: Space, fit: Fit) -> list[str]:
    terms = fit.variances[:, RAW].reshape(len(fit.variances), -1, 3)
    roles = ["inert", "ruled"] + ["shared"] * all(case.op for case in space.problem.cases)
    ruled = np.isin(np.array(fit.prior.roles, dtype=str), roles)
    sizes = np.sqrt((terms[:, :, :2].sum(axis=2) * ruled).max(axis=0))
    return [name for name, column in space.columns.items() if name in LAYOUT_FLAGS and sizes[column] > DOUBTED]


def _thinned(count: int, limit: int, cases: int) -> NDArray[np.intp]:
    """The places of the launches to use: all, or else the latest and an even spread of the others."""
    most = max(round(limit / cases ** (1 / 3)), 20)
    if count <= most:
        return np.arange(count)
    recent = count - most // 3
    return np.append(np.linspace(0, recent - 1, most - most // 3).astype(np.intp), np.arange(recent, count))

"""The most probable size of each term of the model, and which timings were slow for reasons of their own."""

from dataclasses import dataclass

import numpy as np

from mxtune.search.model.kernels import Features, Kernels
from mxtune.search.model.prior import NOISE, OWN_SPREAD, RULE, Prior
from mxtune.search.model.solution import Solution, next_tails, rarity, with_noise
from mxtune.search.space import Floats

ROUNDS, SETTLED = 20, 0.06  # the fit ends early once no log variance moves further than this
OUTLIER_ROUNDS = 3  # slow launches are found first, lest they pass for an effect on all cases
LARGEST_STEP, LARGEST_VARIANCE = 1.5, 4.0


@dataclass(frozen=True)
class Fit:
    """`likelihood` is the log probability of the timings. `score` also counts how far the prior had to bend."""

    prior: Prior
    variances: Floats  # (row, term)
    tails: Floats  # (row, launch)
    likelihood: float
    score: float


class Fitter:
    """Fits priors to the `logs` of launches. `disturbances` are the covariances of drift, cold starts and hosts."""

    def __init__(self, kernels: Kernels, seen: Features, logs: Floats, disturbances: Floats) -> None:
        self._seen, self._logs = seen, logs
        cases, size = logs.shape
        raw = kernels.raw(seen, seen)
        self._rule = np.zeros((cases + 1, RULE.stop, size * size))
        terms = list(kernels.rule(seen, seen, raw, np.arange(cases)))
        self._rule[:-1] = np.stack(terms, axis=1).reshape(cases, RULE.stop, -1)
        self._common = np.concatenate([raw, np.zeros((1, size, size)), disturbances]).reshape(-1, size * size)

    def fit(self, prior: Prior) -> Fit:
        rows, size = len(prior.variances), self._logs.shape[1]
        variances, moves, tails = prior.variances, np.zeros_like(prior.variances), np.ones((rows, size))
        for number in range(ROUNDS):
            noise = variances[:, NOISE, None]
            flat = (variances[:, None, RULE] @ self._rule)[:, 0] + variances[:, RULE.stop :] @ self._common
            logs = self._logs - self._seen.expected(variances)
            covariances = with_noise(flat.reshape(rows, size, size), noise * tails)
            solution = Solution.of(covariances, logs)
            weights, precisions = solution.weights, solution.precisions()
            found, expected = variances * self._sums(weights, precisions, tails)
            if number < OUTLIER_ROUNDS:
                found[-1] = expected[-1] = 0
            before, moves = moves, _step(moves, found, expected, prior.groups)
            tails = next_tails(weights, np.einsum("rii->ri", precisions), noise, tails)
            variances = np.minimum(prior.variances * np.exp(moves), LARGEST_VARIANCE)
            if number > OUTLIER_ROUNDS and np.abs(moves - before).max() < SETTLED:
                break
        likelihood = solution.log_likelihood(covariances, logs) - rarity(tails)
        return Fit(prior, variances, tails, likelihood, likelihood - prior.surprise(moves))

    def _sums(self, weights: Floats, precisions: Floats, tails: Floats) -> Floats:
        """Each term's sum of squares, and its degrees of freedom, per unit of its variance: (2, row, term)."""
        both = np.stack([weights[:, :, None] * weights[:, None, :], precisions], axis=-1)
        flat = both.reshape(len(both), -1, 2)
        sums = np.concatenate([self._rule @ flat, self._common @ flat], axis=1)
        sums[:, NOISE] = np.einsum("riik,ri->rk", both, tails)
        return sums.transpose(2, 0, 1)


def _step(moves: Floats, found: Floats, expected: Floats, groups: Floats) -> Floats:
    """A Newton step on the log variances, whose prior is normal with the correlations of `groups`.

    The likelihood's slope is half of `found` less `expected`.
    """
    found, expected, moves_now = np.maximum(found, 0).ravel(), np.maximum(expected, 0).ravel(), moves.ravel()
    curvature = (found + expected) / 4 + 1e-12
    pull = curvature * moves_now + (found - expected) / 2
    damping = 1 / (1 + curvature * OWN_SPREAD**2)
    normal = groups.T @ (groups * (curvature * damping)[:, None]) + np.eye(groups.shape[1])
    together = groups @ np.linalg.solve(normal, groups.T @ (pull * damping))
    target = damping * (together + OWN_SPREAD**2 * pull)
    return np.asarray(moves_now + np.clip(target - moves_now, -LARGEST_STEP, LARGEST_STEP)).reshape(moves.shape)

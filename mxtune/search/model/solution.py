"""The algebra of cases that share a launch.

A launch's log times are ``case(setting) + shared(setting, launch) + noise``. Given the shared part the cases are
independent, so the exact posterior needs one small matrix for each case, never one over all of them.
"""

from dataclasses import dataclass

import numpy as np

from mxtune.search.space import Floats

LEAST_NOISE = 0.002
CONSTANT = 1.0  # the variance of a case's level
TAILS = 2.0  # degrees of freedom of the noise on its slow side


@dataclass(frozen=True)
class Solution:
    """The inverse covariance of all launches and cases, in factors, and its product with the data."""

    inverses: Floats  # (case, launch, launch)
    coupling: Floats  # the shared part's posterior covariance
    weights: Floats  # (row, launch)

    @classmethod
    def of(cls, covariances: Floats, logs: Floats) -> "Solution":
        inverses, shared = np.asarray(np.linalg.inv(covariances[:-1]), dtype=float), covariances[-1]
        coupling = np.linalg.solve(np.eye(len(shared)) + shared @ inverses.sum(axis=0), shared)
        offsets = coupling @ np.einsum("cij,cj->i", inverses, logs)
        weights = np.einsum("cij,cj->ci", inverses, logs - offsets)
        return cls(inverses, np.asarray(coupling, dtype=float), np.vstack([weights, weights.sum(axis=0)]))

    def log_likelihood(self, covariances: Floats, logs: Floats) -> float:
        """Of the arguments to `of`, but for a constant."""
        coupled = np.eye(len(self.coupling)) + covariances[-1] @ self.inverses.sum(axis=0)
        volume = np.linalg.slogdet(covariances[:-1])[1].sum() + np.linalg.slogdet(coupled)[1]
        return float(-(volume + (logs * self.weights[:-1]).sum()) / 2)

    def precisions(self) -> Floats:
        """Each row's own block of the inverse."""
        blocks = np.concatenate([self.inverses, self.inverses.sum(axis=0)[None]])
        return np.asarray(blocks - blocks @ self.coupling @ blocks)


def with_noise(covariances: Floats, noise: Floats) -> Floats:
    """Add the noise, and for each case an unknown constant."""
    total = covariances + (noise + LEAST_NOISE**2)[:, :, None] * np.eye(noise.shape[1])
    total[:-1] += CONSTANT
    return total


def next_tails(weights: Floats, precisions: Floats, noise: Floats, tails: Floats) -> Floats:
    """Each timing's noise over the usual: a step of expectation-maximisation for Student's t, on the slow side."""
    variances = noise * tails
    squares = (variances * weights) ** 2 + variances * (1 - variances * precisions)
    return np.where(weights > 0, np.maximum((TAILS + squares / noise) / (TAILS + 1), 1), 1.0)


def rarity(tails: Floats) -> float:
    """The log of how much less likely these outliers are than none."""
    return float(TAILS / 2 * np.sum(np.log(tails) + 1 / tails - 1))

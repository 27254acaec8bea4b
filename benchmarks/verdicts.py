"""How often the confirmation invents a win, finds a real one, and holds the truth in its interval."""

import argparse
import sys
from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from benchmarks import search_jobs
from benchmarks.search import FIRST_SEED, noise_for, said, searched
from benchmarks.search_jobs import Floats, Noise
from mxtune.verdict.confirm import Verdict, arms, decide
from mxtune.workload import Case

JOB = (Case(name="job"),)
LAUNCHES = 12


def _from(noise: Callable[[np.random.Generator], Noise]) -> Callable[[np.random.Generator, int], Floats]:
    def factors(rng: np.random.Generator, count: int) -> Floats:
        source = noise(rng)
        return np.array([source.launch(1)[0] for _ in range(count)])

    return factors


NOISES: dict[str, Callable[[np.random.Generator, int], Floats]] = {
    "5%, no outliers": lambda rng, count: np.exp(rng.normal(0, 0.05, count)),
    "5%, outliers, drift, cold": _from(Noise),
    "the same, but harsher": _from(lambda rng: Noise(rng, size=0.054, outliers=0.12, drift=0.012)),
    "skewed slow": lambda rng, count: 1 + rng.gamma(1.5, 0.05, count),
    "two speeds": lambda rng, count: np.exp(rng.normal(0, 0.02, count) + 0.1 * (rng.random(count) < 0.4)),
}


def times_of(factors: Floats, gain: float) -> Floats:
    return factors * [1 - gain * (arm == "candidate") for arm in arms(len(factors))]


def verdict_on(times: Floats) -> Verdict:
    return decide(JOB, [(arm, {"job": float(time)}) for arm, time in zip(arms(len(times)), times, strict=True)])


def rank_test_wins(times: Floats) -> bool:
    """The peer: a one-sided Mann-Whitney test at 1%, which keeps false wins about as rare."""
    candidate = np.array(arms(len(times))) == "candidate"
    return bool(stats.mannwhitneyu(times[candidate], times[~candidate], alternative="less").pvalue <= 0.01)


def rates(noise: str, gain: float, trials: int, launches: int = LAUNCHES) -> tuple[float, float, float]:
    """The share of `faster` verdicts, of intervals that hold the truth, and of the peer's wins."""
    rng = np.random.default_rng([FIRST_SEED, round(100 * gain), *noise.encode()])
    outcomes = []
    for _ in range(trials):
        times = times_of(NOISES[noise](rng, launches), gain)
        verdict = verdict_on(times)
        held = verdict.gain is not None and verdict.gain.low <= gain <= verdict.gain.high
        outcomes.append((verdict.decision == "faster", held, rank_test_wins(times)))
    faster, covered, peer = np.mean(outcomes, axis=0)
    return faster, covered, peer


def flat_sweeps(seeds: Sequence[int]) -> tuple[int, int]:
    """Of whole sweeps where no flag matters: how many had a candidate to confirm, and how many ended `faster`."""
    confirmed = faster = 0
    for job in map(search_jobs.flat, seeds):
        if candidate := searched(job, LAUNCHES)[0].candidate():
            noise = noise_for(job)
            noise.rng = np.random.default_rng([job.problem.seed, 100])
            launches = [(arm, job.launch(candidate, noise).seconds) for arm in arms(LAUNCHES)]  # both arms are alike
            confirmed += 1
            faster += decide(job.problem.cases, launches).decision == "faster"
    return confirmed, faster


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300, help="confirmations for each noise and gain")
    parser.add_argument("--jobs", type=int, default=200, help="whole sweeps where no flag matters")
    options = parser.parse_args()
    met = []
    if options.trials:
        print(f"`faster` verdicts in {options.trials} confirmations of {LAUNCHES} launches (a rank test's in brackets)")
        print(f"{'noise':27}{'no gain':>15}{'10% gain':>15}{'20% gain':>15}{'truth held':>12}")
        for noise in NOISES:
            faster, covered, peer = np.array([rates(noise, gain, options.trials) for gain in (0, 0.1, 0.2)]).T
            met.append(faster[0] <= 0.02 and faster[2] >= 0.9 and covered.min() >= 0.9)
            cells = "".join(f"{f'{ours:.1%} ({theirs:.1%})':>15}" for ours, theirs in zip(faster, peer, strict=True))
            print(f"{noise:27}{cells}{covered.min():12.1%}   {said(met[-1])}", flush=True)
        print("Targets: at most 2% with no gain, at least 90% with 20%, and the truth held at least 90% of the time")
    if options.jobs:
        confirmed, wins = flat_sweeps(range(FIRST_SEED, FIRST_SEED + options.jobs))
        met.append(wins <= 0.02 * options.jobs)
        print(
            f"Of {options.jobs} sweeps where no flag matters, {confirmed} had a candidate to confirm"
            f" and {wins} ended `faster`; at most 2%: {said(met[-1])}"
        )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Launches to a right answer: the time that each method's answer loses against the true optimum, on the same jobs."""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import search_jobs
from benchmarks.search_jobs import Job, Noise
from mxtune.flags.flagset import FlagSet
from mxtune.search.problem import Observation, Problem
from mxtune.search.study import Search
from mxtune.workload import COLLECTIVES, Case, step_seconds

FIRST_SEED = 10_000  # the search was designed, and its constants chosen, on seeds under 2,000


@dataclass(frozen=True)
class Row:
    """A `target` of None asks for no worse than TPE. Rows that lie near their target have more `jobs`."""

    family: Callable[[int], Job]
    launches: int
    target: float | None = None
    jobs: int = 50


ROWS = {
    "ruled": Row(search_jobs.ruled, 12, 0.01, jobs=200),
    "ruled-exactly": Row(search_jobs.ruled_exactly, 12, 0.01),
    "starved": Row(search_jobs.starved, 16, 0.015),
    "starved-silently": Row(search_jobs.starved_silently, 16, 0.015),
    "sixth-flag": Row(search_jobs.sixth_flag, 20, 0.015, jobs=100),
    "simulated-tpu": Row(search_jobs.simulated_tpu, 12),
    "rough": Row(search_jobs.rough, 20),
    "inert-flag-acts": Row(search_jobs.one_inert_flag_acts, 20),
    "one-number": Row(search_jobs.one_number, 20),
    "crashing": Row(search_jobs.crashing, 16),
}


def noise_for(job: Job) -> Noise:
    """Every method meets the same noise, launch for launch."""
    return Noise(np.random.default_rng([job.problem.seed, 99]))


def searched(job: Job, launches: int, sampler: str = "model") -> tuple[Search, list[Observation]]:
    search, noise = Search(replace(job.problem, sampler=sampler)), noise_for(job)
    history: list[Observation] = []
    while len(history) < launches and (changes := search.propose()) is not None:
        history.append(job.launch(changes, noise))
        search.observe(history[-1])
    return search, history


def best_seen(job: Job, history: list[Observation]) -> FlagSet:
    worked = (each for each in history if each.seconds)
    return min(worked, key=lambda each: step_seconds(job.problem.cases, each.seconds or {})).changes


def one_at_a_time(job: Job, launches: int) -> FlagSet:
    """As by hand: move each flag two steps either way from the best so far, then one step, and keep what looks better.

    Premap is sized for it, by mxtune's own search until a launch is not starved.
    """
    noise, space = noise_for(job), job.space
    search, history = Search(job.problem), []
    while len(history) < launches and (not history or history[-1].premap.exhausted):
        history.append(job.launch(search.propose() or FlagSet(), noise))
        search.observe(history[-1])
    moves = [(column, step * side) for step in (2, 1, 1) for column in range(len(space.shape)) for side in (-1, 1)]
    for column, step in moves:
        best = best_seen(job, history)
        setting = space.setting(best)
        assert setting is not None
        setting[column] = np.clip(setting[column] + step, 0, space.shape[column] - 1)
        changes = best.without(space.columns).merged(space.changes(setting))
        if len(history) < launches and space.harmless(setting[None])[0] and all(changes != e.changes for e in history):
            history.append(job.launch(changes, noise))
    return best_seen(job, history)


METHODS: dict[str, Callable[[Job, int], FlagSet]] = {
    "mxtune": lambda job, launches: searched(job, launches)[0].candidate(),
    "TPE": lambda job, launches: best_seen(job, searched(job, launches, "tpe")[1]),
    "random": lambda job, launches: best_seen(job, searched(job, launches, "random")[1]),
    "one flag": one_at_a_time,
    "baseline": lambda job, launches: FlagSet(),
}


def compare(name: str, row: Row, seeds: range) -> bool:
    jobs = map(row.family, seeds)
    losses = np.array([[job.loss(method(job, row.launches)) for method in METHODS.values()] for job in jobs])
    means, error = losses.mean(axis=0), losses[:, 0].std(ddof=1) / np.sqrt(len(seeds))
    met = means[0] <= (row.target or means[1])
    target = f"{row.target:.1%}" if row.target else "TPE's"
    figures = "".join(f"{mean:10.1%}" for mean in means[1:])
    ours = f"{name:17}{len(seeds):5}{row.launches:9}{means[0]:8.2%} ±{error:5.2%}"
    print(f"{ours}{figures}   at most {target}: {said(met)}", flush=True)
    return bool(met)


def choice_seconds(sampler: str, cases: int = 50, launches: int = 200) -> float:
    """The slowest of three choices after many launches. The first has every table still to fill, as on a resume."""
    rng = np.random.default_rng(0)
    ops = list(COLLECTIVES)
    workload = tuple(Case(name=f"case{at}", op=ops[at % len(ops)], bytes=(at + 1) << 21) for at in range(cases))
    problem = Problem(cases=workload, slices=4, on_tpu=True, sampler=sampler)
    job, noise = search_jobs.with_cases(problem), Noise(rng)
    history = [job.launch(job.space.changes(setting), noise) for setting in job.space.pool[:launches]]
    search, slowest = Search(problem, None, history), 0.0
    for _ in range(3):
        began = time.perf_counter()
        changes = search.propose()
        slowest = max(slowest, time.perf_counter() - began)
        search.observe(job.launch(changes or FlagSet(), noise))
    return slowest


def said(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*ROWS, "speed"], default=[*ROWS, "speed"])
    parser.add_argument("--jobs", type=int, help="jobs of each family, instead of each row's own number")
    options = parser.parse_args()
    met = []
    if rows := [name for name in ROWS if name in options.only]:
        print("Mean time lost against the optimum")
        print(
            f"{'family':17}{'jobs':>5}{'launches':>9}{'mxtune':>15}"
            + "".join(f"{name:>10}" for name in list(METHODS)[1:])
        )
        for name in rows:
            met.append(compare(name, ROWS[name], range(FIRST_SEED, FIRST_SEED + (options.jobs or ROWS[name].jobs))))
    if "speed" in options.only:
        ours, tpe = choice_seconds("model"), choice_seconds("tpe")
        met.append(ours < 1)
        print(f"A choice with 50 cases and 200 launches: {ours:.2f} s (TPE {tpe:.2f} s); under 1 s: {said(met[-1])}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

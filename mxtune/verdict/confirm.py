"""The confirmation: a fixed number of fresh launches, and the verdict that they support."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Literal

import numpy as np

from mxtune.results import Gain
from mxtune.verdict.shift import Comparison, Shift, estimate_shift, permutation_p
from mxtune.workload import Case, step_seconds

Arm = Literal["baseline", "candidate"]

TYPICAL_NOISE = 0.054  # between launches on real slices
DOUBT = 0.007  # `faster` allows this chance that there is no gain, under the noise model...
PERMUTATION_LEVEL = 1 / 30  # ...and this one under no model at all
TAIL = 0.015  # left out on each side of the 95% interval: less than 2.5%, since no noise fits the model exactly
SMALLEST_GAIN = 0.01  # less is not worth a change of flags
WORTH_PURSUING = 0.05  # `keep` rules out a gain this large
FEWEST = 8  # the fewest launches, in whole pairs, that can pass the permutation test
MOST_ADVISED = 1000


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The confirmation's decision. `more_launches` is about how many more would settle an inconclusive one."""

    decision: Literal["faster", "keep", "inconclusive"]
    gain: Gain | None = None
    case_gains: Mapping[str, Gain] = field(default_factory=dict)
    slower_cases: tuple[str, ...] = ()
    more_launches: int | None = None


def arms(count: int) -> list[Arm]:
    """ABBA order, which cancels a steady drift."""
    return ["candidate" if number % 4 in (1, 2) else "baseline" for number in range(count)]


def decide(
    cases: Sequence[Case], launches: Sequence[tuple[Arm, Mapping[str, float] | None]], hosts: Sequence[int] = ()
) -> Verdict:
    """The verdict on launches in their order. None is a failed launch. `hosts` numbers each one's set of hosts."""
    failed = any(arm == "candidate" and seconds is None for arm, seconds in launches)
    groups = hosts or [0] * len(launches)
    ran = [
        (number, arm, seconds, group)
        for number, ((arm, seconds), group) in enumerate(zip(launches, groups, strict=True))
        if seconds is not None
    ]
    both = {group for *_, group in ran if len({arm for _, arm, _, other in ran if other == group}) == 2}
    if not (ran := [launch for launch in ran if launch[3] in both]):
        return Verdict(decision="keep") if failed else Verdict(decision="inconclusive", more_launches=FEWEST)

    def compare(times: Sequence[float]) -> Comparison:
        return Comparison(
            logs=np.log(np.clip(times, 1e-12, 1e12)),
            candidate=np.array([arm == "candidate" for _, arm, _, _ in ran]),
            order=np.array([number for number, *_ in ran], dtype=float),
            hosts=np.array([group for *_, group in ran]),
        )

    total = compare([step_seconds(cases, seconds) for _, _, seconds, _ in ran])
    shift = estimate_shift(total)
    gain = _gain(shift)
    faster = gain.estimate >= SMALLEST_GAIN and shift.quantile(1 - DOUBT) < 0
    proven = faster and permutation_p(total) <= PERMUTATION_LEVEL
    if gain.estimate >= SMALLEST_GAIN and not proven:  # the interval must not claim what the tests do not
        gain = Gain(estimate=gain.estimate, low=min(gain.low, 0.0), high=gain.high)

    shifts = {
        case.name: estimate_shift(compare([each[case.name] for _, _, each, _ in ran])) if len(cases) > 1 else shift
        for case in cases
    }
    enough = len(ran) >= 4
    decision: Literal["faster", "keep", "inconclusive"] = "inconclusive"
    if failed or (enough and gain.estimate < SMALLEST_GAIN and gain.high < WORTH_PURSUING):
        decision = "keep"
    elif proven:
        decision = "faster"
    return Verdict(
        decision=decision,
        gain=gain,
        case_gains={name: _gain(each) for name, each in shifts.items()},
        slower_cases=tuple(name for name, each in shifts.items() if enough and _slower(each, len(cases))),
        more_launches=_more_launches(shift, len(ran)) if decision == "inconclusive" else None,
    )


def smallest_gain(count: int, noise: float = TYPICAL_NOISE) -> float | None:
    """The gain that `count` launches confirm about four times in five. None if they are too few for any claim."""
    if math.comb(max(count, 0), max(count, 0) // 2) * PERMUTATION_LEVEL < 1:
        return None
    return max(SMALLEST_GAIN, -math.expm1(-_errors_needed(count) * 2 * noise / math.sqrt(count)))


def _errors_needed(count: int) -> float:
    """How many standard errors a gain must be. The factor pays for learning the noise from the same launches."""
    return (NormalDist().inv_cdf(1 - DOUBT) + NormalDist().inv_cdf(0.8)) * (1 + 3 / count)


def _gain(shift: Shift) -> Gain:
    estimate, low, high = (round(-math.expm1(shift.quantile(share)), 5) + 0.0 for share in (0.5, 1 - TAIL, TAIL))
    return Gain(estimate=estimate, low=low, high=high)


def _slower(shift: Shift, cases: int) -> bool:
    """The chance of a false alarm is shared out among the cases."""
    return shift.quantile(0.5) > SMALLEST_GAIN and shift.quantile(0.025 / cases) > 0


def _more_launches(shift: Shift, done: int) -> int:
    """How many more, in whole ABBA blocks, would settle it if the estimate and the noise stayed as they are."""
    gain = -shift.quantile(0.5)
    margin = gain if gain >= SMALLEST_GAIN else WORTH_PURSUING - gain
    error = (shift.quantile(0.84) - shift.quantile(0.16)) / 2
    needed = max(FEWEST, done * (NormalDist().inv_cdf(1 - DOUBT) * 1.2 * error / margin) ** 2)
    return min(MOST_ADVISED, 4 * max(1, math.ceil((needed - done) / 4)))

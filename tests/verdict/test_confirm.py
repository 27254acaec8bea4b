import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.verdicts import rates, times_of, verdict_on
from mxtune.verdict.confirm import arms, decide, smallest_gain
from mxtune.workload import Case

JOB = (Case(name="job"),)
WOBBLE = np.array([1.03, 0.98, 1.04, 0.95, 1.01, 0.96, 1.02, 1.06, 0.97, 1.0, 1.05, 0.99])


def launches_of(times):
    return [(arm, time and {"job": time}) for arm, time in zip(arms(len(times)), times, strict=True)]


def test_arms_go_abba():
    assert "".join(arm[0] for arm in arms(9)) == "bccbbccbb"
    assert arms(0) == []


def test_a_clear_gain_is_faster():
    verdict = verdict_on(times_of(WOBBLE, 0.3))
    assert (verdict.decision, verdict.more_launches, verdict.slower_cases) == ("faster", None, ())
    assert 0.24 < verdict.gain.low < 0.3 < verdict.gain.high < 0.36


def test_a_clear_loss_is_keep():
    verdict = verdict_on(times_of(WOBBLE, -0.3))
    assert (verdict.decision, verdict.slower_cases) == ("keep", ("job",))


def test_a_gain_within_the_noise_says_how_many_more_launches():
    small, smaller = (verdict_on(times_of(WOBBLE, gain)) for gain in (0.04, 0.02))
    assert (small.decision, smaller.decision) == ("inconclusive", "inconclusive")
    assert small.gain.low <= 0 < small.gain.estimate
    assert 4 <= small.more_launches < smaller.more_launches
    assert verdict_on(times_of(np.resize(WOBBLE, 12 + small.more_launches), 0.04)).decision == "faster"


@pytest.mark.parametrize(("gain", "decision"), [(0, "keep"), (0.002, "keep"), (0.02, "faster"), (0.9, "faster")])
def test_ties_and_no_noise(gain, decision):
    verdict = verdict_on(times_of(np.ones(12), gain))
    assert verdict.decision == decision
    assert verdict.gain.estimate == pytest.approx(gain, abs=0.001)
    assert verdict.gain.low <= gain <= verdict.gain.high


@pytest.mark.parametrize("slow", [[1], [1, 6], [0], [0, 3], [0, 5]])
def test_slow_launches_neither_hide_a_gain_nor_make_one(slow):
    factors = WOBBLE.copy()
    factors[slow] *= 1.7
    assert verdict_on(times_of(factors, 0.25)).decision == "faster"
    assert verdict_on(factors).decision != "faster"


def test_drift_is_no_gain():
    assert verdict_on(np.linspace(1.3, 1, 12)).decision != "faster"


@pytest.mark.parametrize("count", range(10))
def test_too_few_launches_make_no_claim(count):
    verdict = decide(JOB, launches_of(times_of(WOBBLE[:count], 0.5).tolist()))
    assert (verdict.decision == "faster") == (count >= 7) == (smallest_gain(count) is not None)
    assert (verdict.gain is None) == (count < 2)
    if count < 7:
        assert verdict.decision == "inconclusive"
        assert count + verdict.more_launches >= 7


def test_a_candidate_that_failed_never_wins():
    times = times_of(WOBBLE, 0.5).tolist()
    assert decide(JOB, launches_of([*times[:10], None, times[11]])).decision == "keep"
    assert decide(JOB, launches_of([1.0, None])) == decide(JOB, launches_of([None, None]))
    assert decide(JOB, launches_of([1.0, None])).decision == "keep"
    assert decide(JOB, launches_of([None, *times[1:]])).decision == "faster"


def test_launches_are_compared_within_a_set_of_hosts():
    hosts = [0] * 5 + [1] * 7
    factors = WOBBLE * (1 + np.array(hosts))
    verdict = decide(JOB, launches_of(times_of(factors, 0.2).tolist()), hosts)
    assert verdict.decision == "faster"
    assert verdict.gain.low < 0.2 < verdict.gain.high
    assert decide(JOB, launches_of(factors.tolist()), hosts).decision != "faster"
    assert decide(JOB, launches_of([2.0, 1.0, 1.0]), [0, 1, 1]).gain is None


def test_a_slower_case_is_flagged_even_when_the_whole_is_faster():
    cases = (Case(name="large", calls=10), Case(name="small"), Case(name="same"))
    columns = zip(arms(12), times_of(WOBBLE, 0.3), times_of(WOBBLE, -0.2), WOBBLE, strict=True)
    verdict = decide(cases, [(arm, {"large": a, "small": b, "same": c}) for arm, a, b, c in columns])
    assert (verdict.decision, verdict.slower_cases) == ("faster", ("small",))
    assert verdict.case_gains["large"].estimate > verdict.gain.estimate


def test_many_cases_raise_no_false_alarm():
    rng, cases = np.random.default_rng(0), [Case(name=str(number)) for number in range(50)]
    launches = [(arm, {case.name: rng.lognormal(0, 0.05) for case in cases}) for arm in arms(12)]
    assert decide(cases, launches).slower_cases == ()


def test_a_long_confirmation_settles_a_small_gain():
    verdict = verdict_on(times_of(np.random.default_rng(0).lognormal(0, 0.05, 200), 0.04))
    assert verdict.decision == "faster"
    assert 0.015 < verdict.gain.low < verdict.gain.high < 0.065


@settings(max_examples=40)
@given(st.lists(st.floats(0, 1e9) | st.sampled_from([1.0, 2.0]), min_size=2, max_size=13))
def test_any_times_give_a_finite_interval_that_agrees_with_the_decision(times):
    verdict = verdict_on(np.array(times))
    gain = verdict.gain
    assert -math.inf < gain.low <= gain.estimate <= gain.high <= 1
    assert (verdict.decision == "faster") == (gain.low > 0 and gain.estimate >= 0.01)
    assert (verdict.decision == "inconclusive") == (verdict.more_launches is not None)


def test_error_rates_under_outliers_drift_and_a_cold_start():
    noise = "5%, outliers, drift, cold"
    (false, held, _), (power, held_too, _) = rates(noise, 0, 100), rates(noise, 0.2, 100)
    assert false <= 0.02
    assert power >= 0.9
    assert (held + held_too) / 2 >= 0.9


def test_the_smallest_gain_is_confirmed_about_four_times_in_five():
    assert smallest_gain(8) > smallest_gain(12) > smallest_gain(40)
    assert 0.68 <= rates("5%, outliers, drift, cold", smallest_gain(12, noise=0.05), 100)[0] <= 0.92

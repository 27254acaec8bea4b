"""From a run's launches to its result."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence

from mxtune.findings import Finding
from mxtune.runs.record import Launch, Run
from mxtune.runs.result import ArmTimes, CaseResult, LaunchCounts, Result
from mxtune.verdict.confirm import Verdict, decide
from mxtune.workload import Case


def conclude(run: Run) -> Result:
    verdict = _verdict(run)
    counted = [launch for launch in run.launches if launch.counted]
    return Result(
        measured_on=run.measured_on,
        verdict=verdict.decision,
        gain=verdict.gain,
        baseline=run.sweep.baseline_flags,
        candidate=run.candidate,
        launches=LaunchCounts(
            search=len(run.searched),
            confirm=len(run.confirmed),
            failed=sum(launch.failure is not None for launch in counted),
            repeated=len(run.launches) - len(counted),
        ),
        cases=tuple(
            dataclasses.replace(case, gain=verdict.case_gains.get(case.name), slower=case.name in verdict.slower_cases)
            for case in case_results(run)
        ),
        more_launches=verdict.more_launches,
        findings=tuple(findings(run)),
        versions=run.manifest.versions,
        runtime=run.manifest.runtime,
    )


def _verdict(run: Run) -> Verdict:
    if not run.candidate:
        return Verdict(decision="keep")
    if not (confirmed := run.confirmed):
        return Verdict(decision="inconclusive")
    return decide(
        run.sweep.cases,
        [("candidate" if launch.role == "candidate" else "baseline", launch.seconds) for launch in confirmed],
        [launch.hosts for launch in confirmed],
    )


def case_results(run: Run) -> tuple[CaseResult, ...]:
    """Each case's times so far, with no claim."""
    baselines = [launch for launch in run.confirmed or run.searched if not launch.changes]
    candidates = [launch for launch in run.confirmed if launch.role == "candidate"]
    return tuple(
        CaseResult(
            name=case.name,
            op=case.op,
            bytes=case.bytes,
            calls=case.calls,
            baseline=summarise(case, baselines, run.sweep.cluster.slices),
            candidate=summarise(case, candidates, run.sweep.cluster.slices),
        )
        for case in run.sweep.cases
    )


def summarise(case: Case, launches: Sequence[Launch], slices: int) -> ArmTimes | None:
    """Medians over the launches that worked. Bandwidths follow nccl-tests, summed over a host's devices."""
    measurements = [launch.measurement for launch in launches if launch.measurement]
    if not measurements:
        return None
    timings = [measurement.timings[case.name] for measurement in measurements]
    seconds = statistics.median(timing.seconds for timing in timings)
    firsts = [timing.first_call for timing in timings if timing.first_call is not None]
    moved = dataclasses.replace(case, bytes=timings[0].bytes or case.bytes)
    per_second = measurements[0].devices_per_host / seconds
    return ArmTimes(
        seconds=seconds,
        first_call_seconds=statistics.median(firsts) if firsts else None,
        algorithm_bandwidth=max(moved.bytes, moved.output_bytes(slices)) * per_second if case.op else None,
        bus_bandwidth=moved.sent_bytes(slices) * per_second if case.op else None,
    )


def findings(run: Run) -> Iterator[Finding]:
    """What bears on the verdict: the preflight's and the search's findings, and the baseline's symptoms."""
    yield from run.manifest.findings
    if not run.sweep.launcher.local:
        hosts = run.manifest.host_findings
        yield from (finding for finding in hosts if finding.severity == "problem" or finding.rule == "odd-host")
    measured = [launch for launch in run.launches if launch.measurement]
    first = next((launch for launch in measured if not launch.changes), None)
    for finding in first.findings if first else ():
        if finding.severity == "problem":
            yield _seen_in_baseline(finding)
    yield from (dataclasses.replace(finding, flags={}) for finding in run.manifest.search_findings)
    yield from _caveats(run, measured)


def _seen_in_baseline(finding: Finding) -> Finding:
    """The symptom without its advice, which the search has overtaken and the verdict could contradict."""
    symptom = finding.message.partition(". ")[0] if finding.flags else finding.message
    return dataclasses.replace(finding, where=f"baseline, {finding.where}", message=symptom, flags={})


def _caveats(run: Run, measured: Sequence[Launch]) -> Iterator[Finding]:
    def note(rule: str, message: str) -> Finding:
        return Finding(rule=rule, severity="note", where="sweep", message=message)

    if run.measured_on != "cpu" and measured and not any(launch.echoed for launch in measured):
        yield note(
            "flags-unproven",
            "no launch's output or logs held libtpu's echo of its flags, so nothing proves that they arrived",
        )
    if len({launch.hosts for launch in measured}) > 1:
        yield note("hosts-changed", "the hosts changed during the run; timings were compared only within each set")
    unsettled = [
        case.name
        for case in run.sweep.cases
        if 2 * sum(not each.measurement.timings[case.name].settled for each in measured if each.measurement)
        > len(measured)
    ]
    if unsettled:
        yield note(
            "unsettled",
            f"in most launches the warm-up of {', '.join(unsettled)} reached its cap before timings settled;"
            " raise the cap under [benchmark]",
        )
    if run.damaged:
        yield note("records-lost", f"left out, being missing or damaged: {', '.join(run.damaged)}")

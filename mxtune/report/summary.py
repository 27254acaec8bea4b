"""A result in the terminal: a table by case, the verdict, and the string to paste."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from mxtune.flags.table import VARIABLE
from mxtune.report import wording
from mxtune.report.terminal import finding_lines, table
from mxtune.runs.result import ArmTimes, CaseResult, Result
from mxtune.units import format_duration, format_rate, format_size


def result_lines(result: Result, sweep: Path) -> list[str]:
    verdict = [wording.verdict_sentence(result), wording.slower_sentence(result)]
    cases = case_table(result.cases)
    blocks = [
        finding_lines(result.findings),
        table(cases[0], cases[1:]) if cases else [],
        [line for line in verdict if line],
        _flags(result),
        _next_step(result, sweep),
    ]
    return [line for block in blocks if block for line in ("", *block)]


def case_table(cases: Iterable[CaseResult]) -> list[list[str]]:
    """A header and a row for each case that was timed, without empty columns."""
    rows = [_row(case) for case in cases if case.baseline]
    if not rows:
        return []
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return [header, *([row[name] for name in header] for row in rows)]


def _row(case: CaseResult) -> dict[str, str]:
    def seconds(arm: ArmTimes | None) -> str:
        return format_duration(arm.seconds) if arm else ""

    rates = [arm.bus_bandwidth for arm in (case.baseline, case.candidate) if arm and arm.bus_bandwidth]
    return {
        "case": case.name,
        "op": case.op or "",
        "bytes": format_size(case.bytes) if case.op else "",
        "calls": f"{case.calls:g}",
        "baseline": seconds(case.baseline),
        "candidate": seconds(case.candidate),
        "saved": wording.percent(case.gain.estimate) if case.gain else "",
        "95% interval": wording.interval(case.gain) if case.gain else "",
        "bus bandwidth": " -> ".join(map(format_rate, rates)),
        " ": "slower" if case.slower else "",
    }


def _flags(result: Result) -> list[str]:
    lines = [wording.measured_on_sentence(result.measured_on, result.runtime)]
    if result.flags:
        lines.append(f"export {VARIABLE}={shlex.quote(result.libtpu_init_args)}")
    else:
        lines.append(f"There is nothing to paste: leave {VARIABLE} as it is.")
    return lines


def _next_step(result: Result, sweep: Path) -> list[str]:
    flags = f"--flags={shlex.quote(str(result.candidate))}"
    if result.verdict == "inconclusive":
        count = f" to {result.launches.confirm + result.more_launches}" if result.more_launches else ""
        return [
            f"To settle it, raise search.confirm{count} and confirm the candidate afresh:",
            f"    mxtune compare {shlex.quote(str(sweep))} {flags}",
        ]
    if result.verdict == "faster" and result.measured_on != "command":
        return [
            wording.NOT_STEP_TIME,
            'To check it on the real job, describe that in a sweep file with engine = "command", and run:',
            f"    mxtune compare JOB.toml {flags}",
        ]
    return []

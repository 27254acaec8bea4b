"""Finds a job's timings in its output."""

import math
import re
from collections.abc import Sequence

from mxtune.engines.command.settings import CommandSettings
from mxtune.engines.output import RUNTIME_LOG_LINE
from mxtune.results import FailureKind

_EXPONENT = re.compile(r"[eE][+-]\d+")  # a pattern such as [\d.]+ stops short of it, and would read 5e-05 as 5


class MetricError(Exception):
    def __init__(self, kind: FailureKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def find_matches(output: str, settings: CommandSettings, cases: Sequence[str]) -> dict[str, list[str]]:
    """Each match's value as printed, by the case that it names, which may be none of `cases`.

    libtpu's log is left out first: its lines are full of durations, and they may cut into one of the job's.
    """
    group, names_cases = settings.value_group, settings.names_cases
    found: dict[str, list[str]] = {}
    for match in settings.pattern.finditer(RUNTIME_LOG_LINE.sub("", output)):
        case = (match["case"] or "").strip() if names_cases else cases[0]
        exponent = _EXPONENT.match(match.string, match.end(group)) if match[group] else None
        found.setdefault(case, []).append((match[group] or "") + (exponent[0] if exponent else ""))
    return found


def read_seconds(case: str, values: Sequence[str], skip: int) -> list[float]:
    """A case's samples. Those skipped may be anything, as a first step's often is."""
    if len(values) <= skip:
        raise MetricError("no-output", f"skip = {skip} drops all {len(values)} matches for case {case}; lower it")
    return [_seconds(case, text) for text in values[skip:]]


def as_seconds(text: str) -> float | None:
    """A positive, finite number. A full stop or comma after it is the sentence's."""
    try:
        number = float(text.strip().rstrip(".,"))
    except ValueError:
        return None
    return number if math.isfinite(number) and number > 0 else None


def _seconds(case: str, text: str) -> float:
    if (number := as_seconds(text)) is None:
        raise MetricError("wrong-result", f"case {case} took {text[:40]!r}, which is not a positive number of seconds")
    return number

"""The result of a sweep or a comparison."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator

from mxtune.findings import Finding
from mxtune.flags.flagset import FlagSet
from mxtune.results import Gain, MeasuredOn, Runtime


def _flags_from_store(texts: object) -> FlagSet:
    if not isinstance(texts, Mapping):
        raise ValueError("flags are stored as a map")
    return FlagSet(texts)


StoredFlags = Annotated[
    FlagSet,
    PlainValidator(_flags_from_store),
    PlainSerializer(lambda flags: {name: flags.text(name) for name in flags}),
]


@dataclass(frozen=True, kw_only=True)
class ArmTimes:
    """One case under one set of flags: medians over launches. Bandwidths are bytes per second and host."""

    seconds: float
    first_call_seconds: float | None = None
    algorithm_bandwidth: float | None = None
    bus_bandwidth: float | None = None


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    """One case. Without a confirmation, `baseline` comes from the search, and there is no `candidate` or `gain`."""

    name: str
    op: str | None
    bytes: int
    calls: float
    baseline: ArmTimes | None = None
    candidate: ArmTimes | None = None
    gain: Gain | None = None
    slower: bool = False


@dataclass(frozen=True, kw_only=True)
class LaunchCounts:
    """`failed` launches are among `search` and `confirm`; `repeated` ones were outside the budget."""

    search: int = 0
    confirm: int = 0
    failed: int = 0
    repeated: int = 0


@dataclass(frozen=True, kw_only=True)
class Result:
    """A verdict, what it was measured on, and the flags to run with."""

    measured_on: MeasuredOn
    verdict: Literal["faster", "keep", "inconclusive"]
    gain: Gain | None
    baseline: StoredFlags
    candidate: StoredFlags
    launches: LaunchCounts
    cases: tuple[CaseResult, ...] = ()
    more_launches: int | None = None
    findings: tuple[Finding, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    runtime: Runtime | None = None

    @property
    def recommended(self) -> FlagSet:
        """The candidate if it was confirmed faster, else nothing."""
        return self.candidate if self.verdict == "faster" else FlagSet()

    @property
    def flags(self) -> FlagSet:
        """The baseline with `recommended` merged in."""
        return self.baseline.merged(self.recommended)

    @property
    def libtpu_init_args(self) -> str:
        return str(self.flags)

    def to_json(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        return {
            "version": 1,
            "measured_on": self.measured_on,
            "runtime": self.runtime,
            "verdict": self.verdict,
            "gain": dataclasses.asdict(self.gain) if self.gain else None,
            "candidate": dict(self.candidate),
            "recommended": dict(self.recommended),
            "libtpu_init_args": self.libtpu_init_args,
            "launches": dataclasses.asdict(self.launches),
            "more_launches": self.more_launches,
            "cases": [dataclasses.asdict(case) for case in self.cases],
            "findings": [finding.to_json() for finding in self.findings],
            "versions": dict(self.versions),
        }

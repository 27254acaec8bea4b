"""What a search is asked, and what it learns from each launch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mxtune.flags.flagset import FlagSet, FlagValue
from mxtune.hosts.budget import MemoryBudget
from mxtune.results import PremapEvidence
from mxtune.workload import Case

SAMPLERS = ("model", "tpe", "random", "grid")


@dataclass(frozen=True)
class Range:
    """The powers of two from `low` to `high`."""

    low: int
    high: int


@dataclass(frozen=True)
class Choices:
    values: Sequence[FlagValue]


@dataclass(frozen=True)
class Auto:
    """Premap is sized from evidence. Another of the five flags takes its default range."""


Entry = Range | Choices | Auto


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A `space` of None is the default one. `own_job` says that launches run the user's job, not a benchmark."""

    cases: tuple[Case, ...]
    slices: int
    baseline: FlagSet = field(default_factory=FlagSet)
    space: Mapping[str, Entry] | None = None
    on_tpu: bool = False
    own_job: bool = False
    libtpu: str | None = None
    budget: MemoryBudget = field(default_factory=MemoryBudget)
    seed: int = 0
    sampler: str = "model"


@dataclass(frozen=True)
class Observation:
    """One launch of the baseline with `changes` merged in. `seconds` is None if it failed.

    `pieces` is what its profile showed, by case. `hosts` numbers the set of hosts, and rises when they change.
    """

    changes: FlagSet
    seconds: Mapping[str, float] | None
    premap: PremapEvidence = field(default_factory=PremapEvidence)
    pieces: Mapping[str, int] = field(default_factory=dict)
    hosts: int = 0
    devices_per_host: int = 1

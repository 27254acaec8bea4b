"""One host's clues, put in order and divided among the starts of libtpu that they belong to."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mxtune.findings import Finding
from mxtune.flags.flagset import FlagSet
from mxtune.flags.parse import parse_located
from mxtune.profiles.logs.clues import Clue

_KINDS = ("argument", "numa", "transport", "pool", "peak", "failed", "full", "too-large")


@dataclass(frozen=True, kw_only=True)
class Start:
    """One run of libtpu. Sizes are bytes, and None is what the log does not show."""

    flags: FlagSet | None = None
    ignored: tuple[Finding, ...] = ()  # one for each argument that it received and did not take for a flag
    whole_echo: bool = False  # no argument is missing from the middle, as happens when Ray drops repeated lines
    transport_ready: bool = False
    numa_nodes: int | None = None
    pool: int | None = None
    peak: int | None = None
    exhausted: bool = False
    failed: int = 0  # the largest allocation that did not fit
    oversized: int | None = None  # the largest message that gRPC refused; 0 if its size is not given

    @property
    def shows_megascale(self) -> bool:
        return self.transport_ready or self.pool is not None or bool(self.peak) or self.exhausted


def split_starts(files: Iterable[Sequence[Clue]]) -> tuple[Start, ...]:
    """The starts in one host's files, oldest first. A start or a line that several files repeat counts once."""
    ordered = [_oldest_first(kept) for clues in files if (kept := [clue for clue in clues if clue.kind in _KINDS])]
    months = {clues[0].time[:2] for clues in ordered}
    new_year = {"12", "01"} <= months  # lines carry no year
    ordered.sort(key=lambda clues: (new_year and "01" <= clues[0].time < "07", clues[0].time))
    groups = [group for clues in ordered for group in _groups(clues)]
    placed = {clue for group in groups if _echo(group) for clue in group}
    starts: dict[frozenset[Clue], list[Clue]] = {}
    latest: frozenset[Clue] = frozenset()
    for group in groups:
        latest = _echo(group) or latest  # lines with no echo, as in a WARNING file, join the start before them
        if new := group if _echo(group) else [clue for clue in group if clue not in placed]:
            starts.setdefault(latest, []).extend(new)
    return tuple(map(_start, starts.values()))


def _echo(group: Iterable[Clue]) -> frozenset[Clue]:
    return frozenset(clue for clue in group if clue.kind == "argument")


def _oldest_first(clues: list[Clue]) -> list[Clue]:
    """Cloud Logging gives the newest line first."""
    places = [(clue.time, clue.number() if clue.kind == "argument" else math.inf) for clue in clues]
    falls = sum((later < earlier) - (later > earlier) for earlier, later in itertools.pairwise(places))
    return clues[::-1] if falls > 0 else clues


def _groups(clues: Iterable[Clue]) -> list[list[Clue]]:
    """One group for each start. An argument's number, seen again, begins a new one.

    Processes in one file differ by their main thread. In containers even that may be alike, so an argument goes first
    to an echo that has just reached the number before it.
    """
    groups: list[list[Clue]] = [[]]
    latest: dict[str, list[Clue]] = {}  # by thread
    echoed: dict[str, set[int]] = {}  # the numbers in that group
    awaiting: dict[tuple[str, int], list[list[Clue]]] = defaultdict(list)  # by thread and next number
    for clue in clues:
        group = latest.get(clue.thread, groups[-1])
        if clue.kind == "argument":
            number = clue.number()
            if waiting := awaiting[clue.thread, number]:
                group = waiting.pop()
            elif clue.thread not in echoed or number in echoed[clue.thread]:
                groups.append(group := [])
                latest[clue.thread], echoed[clue.thread] = group, set()
            if group is latest[clue.thread]:
                echoed[clue.thread].add(number)
            awaiting[clue.thread, number + 1].append(group)
        group.append(clue)
    return groups


def _start(clues: Sequence[Clue]) -> Start:
    def largest(*places: tuple[str, int]) -> int | None:
        """A place is a kind of clue and the index of a number in it."""
        return max((clue.number(index) for clue in clues for kind, index in places if clue.kind == kind), default=None)

    echo = {clue.number(): clue.values[1] for clue in clues if clue.kind == "argument"}
    parsed = parse_located(" ".join(echo[index] for index in sorted(echo) if index), lambda _: "", trusted=True)
    whole = bool(echo) and len(echo) > max(echo)
    return Start(
        flags=parsed.readable if echo else None,
        ignored=tuple(each for each in parsed.findings if whole and each.rule == "flag-ignored"),
        whole_echo=whole,
        transport_ready=any(clue.kind == "transport" for clue in clues),
        numa_nodes=largest(("numa", 0)) or None,
        pool=largest(("failed", 1), ("full", 0)) or largest(("pool", 0)),
        peak=largest(("peak", 0), ("failed", 2), ("full", 1)) or None,
        exhausted=any(clue.kind in ("failed", "full") for clue in clues),
        failed=largest(("failed", 0)) or 0,
        oversized=largest(("too-large", 0)),
    )

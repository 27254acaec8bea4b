"""libtpu's logs, from files, folders or text, as one table per host."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mxtune.flags.flagset import FlagSet
from mxtune.profiles.logs.clues import Clue, LastLine, Origin, read_clues
from mxtune.profiles.logs.files import find_logs
from mxtune.profiles.logs.starts import Start, split_starts
from mxtune.profiles.logs.troubles import Said, Trouble, gather_troubles
from mxtune.profiles.text import READ_ERRORS

MAX_CLUES = 500_000

_MOST_OF_A_KIND = 1000  # of one host's troubles in one file: a hung host repeats itself
_FLOODS = ("peak", "failed", "full", "too-large")
_FOLDER_OWNED = re.compile(r"tpu_driver\b.*|(std(out|err)|output|out|err|log|\d+\.log)(\.(txt|log))?(\.\d+)?(\.gz)?")
_NAMELESS_FOLDERS = ("tpu_logs", "logs", "log", "tmp", "")


@dataclass(frozen=True)
class RefusedStart:
    """A flag that stopped the start. `message` is libtpu's own; `xla-flags` is one that was put in ``XLA_FLAGS``."""

    name: str
    message: str
    kind: Literal["unknown", "illegal", "xla-flags"]


@dataclass(frozen=True, kw_only=True)
class HostLog:
    """One host. `starts` has each start of libtpu, oldest first; `damage` names files that were not read in full.

    `last_time` is that of its last line, as ``mmdd hh:mm:ss.uuuuuu``, or empty if no line has one.
    """

    name: str
    starts: tuple[Start, ...] = ()
    rejected: tuple[RefusedStart, ...] = ()
    damage: tuple[str, ...] = ()
    troubles: tuple[Trouble, ...] = ()
    last_time: str = ""

    @property
    def flags(self) -> FlagSet | None:
        """What libtpu received at its last start, its own additions included. None: it echoed nothing."""
        return next((start.flags for start in reversed(self.starts) if start.flags is not None), None)

    @property
    def message_too_large(self) -> bool:
        return any(start.oversized is not None for start in self.starts)


@dataclass
class _Source:
    """A file, or the files that make up one host's folder. `clues` has a list for each file that an origin is in."""

    clues: dict[Origin, list[list[Clue]]] = field(default_factory=dict)
    said: dict[Origin, list[list[Said]]] = field(default_factory=dict)
    last_times: dict[Origin, str] = field(default_factory=dict)
    damage: list[str] = field(default_factory=list)

    def read(self, blocks: Iterable[str]) -> None:
        """Read one file. A flood of one message is kept once in ten seconds, at its largest."""
        kept: dict[Origin, list[Clue]] = {}
        recent: dict[Origin, dict[tuple[str, str], int]] = defaultdict(dict)
        said: dict[Origin, list[Said]] = {}
        repeats: Counter[tuple[Origin, str]] = Counter()
        count = 0
        for origin, clue in read_clues(blocks):
            if isinstance(clue, LastLine):
                self.last_times[origin] = max(clue.time, self.last_times.get(origin, ""))
                continue
            if isinstance(clue, Said):
                if origin not in said:
                    self.said.setdefault(origin, []).append(said.setdefault(origin, []))
                repeats[origin, clue.kind] += 1
                if clue.kind == "digest":
                    repeats[origin, "halted"] = 0
                if repeats[origin, clue.kind] <= _MOST_OF_A_KIND:
                    said[origin].append(clue)
                continue
            if origin not in kept:
                self.clues.setdefault(origin, []).append(kept.setdefault(origin, []))
            clues = kept[origin]
            if clue.kind == "argument":
                recent[origin].clear()
            elif clue.kind in _FLOODS:
                at = recent[origin].setdefault((clue.kind, clue.time[: len("mmdd hh:mm:s")]), len(clues))
                if at < len(clues):
                    clues[at] = max(clues[at], clue, key=lambda each: [int(value or 0) for value in each.values])
                    continue
            clues.append(clue)
            count += 1
            if count > MAX_CLUES:
                raise OSError(f"only its first {MAX_CLUES:,} lines on flags and premap were read")

    @property
    def machines(self) -> list[str]:
        return [origin.machine for origin in self.clues if origin.machine and not origin.label]

    def host_of(self, origin: Origin, own_name: str) -> str:
        is_shared = not origin.label and len(self.machines) > 1
        return origin.label or (origin.machine if is_shared else "") or own_name


def read_logs(paths: Sequence[Path | str]) -> list[HostLog]:
    """The hosts in these files, folders and buckets. A path that does not exist is an `InputError`."""
    sources: dict[Path, _Source] = defaultdict(_Source)
    for file in find_logs(paths):
        source = sources[_owner(file.path)]
        try:
            source.read(file.blocks())
        except READ_ERRORS as error:
            source.damage.append(f"{file.url or file.path}: {getattr(error, 'strerror', None) or error}")
    names = _names(sources)
    telling = {owner: source for owner, source in sources.items() if source.clues}
    if len(telling) > 1:
        names |= _names(telling)  # files with no line from libtpu must not lengthen the others' names
    return _hosts({names[owner]: source for owner, source in sources.items()})


def _owner(file: Path) -> Path:
    """A file with a name of its own is a host; ``tpu_driver.*``, ``stderr`` and the like belong to their folder."""
    file = Path(os.path.abspath(file))
    if _FOLDER_OWNED.fullmatch(file.name):
        return file.parent
    return file.with_name(re.sub(r"(?<=.)(\.(log|txt|out|err|stdout|stderr|INFO|WARNING|ERROR|gz))+$", "", file.name))


def _names(sources: dict[Path, _Source]) -> dict[Path, str]:
    """The shortest end of each path that tells it from the others. A lone log folder is named after its machine."""
    parts = {owner: [part for part in owner.parts[1:] if part not in _NAMELESS_FOLDERS] for owner in sources}
    names: dict[Path, str] = {}
    for depth in range(1, max(map(len, parts.values()), default=0) + 1):
        ends = {owner: "/".join(parts[owner][-depth:]) for owner in sources}
        counts = Counter(ends.values())
        names = {owner: end for owner, end in ends.items() if end and counts[end] == 1} | names
    if len(sources) == 1:
        [(owner, source)] = sources.items()
        if source.machines and owner.is_dir() and owner.parent.name != "logs":
            return {owner: source.machines[0]}
    return {owner: names.get(owner, str(owner)) for owner in sources}


def _hosts(sources: dict[str, _Source]) -> list[HostLog]:
    clues: dict[str, list[list[Clue]]] = defaultdict(list)
    said: dict[str, list[list[Said]]] = defaultdict(list)
    last_times: dict[str, str] = defaultdict(str)
    for name, source in sources.items():
        troubled = [origin for origin, files in source.said.items() if gather_troubles(files)]
        is_labelled = any(origin.label for origin in (*source.clues, *troubled))
        if source.damage or not (source.clues or is_labelled):
            clues.setdefault(name, [])
        for origin, files in source.clues.items():
            clues[source.host_of(origin, name)] += files
        for origin, lines in source.said.items():
            said[source.host_of(origin, name)] += lines
        for origin, time in source.last_times.items():
            host = source.host_of(origin, name)
            last_times[host] = max(time, last_times[host])
            if origin.label and is_labelled:
                clues.setdefault(host, [])  # a host that fell silent may have said nothing else of note
    troubles = {name: gather_troubles(files) for name, files in said.items()}
    names = {*clues, *(name for name in troubles if troubles[name])}
    return [
        HostLog(
            name=name,
            starts=split_starts(clues[name]),
            rejected=_rejections(itertools.chain(*clues[name])),
            damage=tuple(sources[name].damage) if name in sources else (),
            troubles=troubles.get(name, ()),
            last_time=last_times[name],
        )
        for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    ]


def _rejections(clues: Iterable[Clue]) -> tuple[RefusedStart, ...]:
    """The first message about each flag: libtpu follows some with a second, about an empty value."""
    found: dict[str, RefusedStart] = {}
    for clue in clues:
        match clue.kind:
            case "unknown" | "illegal" | "xla-flags" as kind:
                message, name = clue.values
                found.setdefault(name, RefusedStart(name, message.removeprefix("ERROR: ").strip(), kind))
    return tuple(found.values())

"""libtpu's logs, from files, folders or text, as one table per host."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mxtune.errors import InputError
from mxtune.flags.flagset import FlagSet
from mxtune.profiles.logs.clues import Clue, Origin, read_clues
from mxtune.profiles.logs.starts import Start, split_starts
from mxtune.profiles.text import READ_ERRORS, read_blocks

MAX_CLUES = 500_000

_FLOODS = ("peak", "failed", "full", "too-large")
_FOLDER_OWNED = re.compile(r"tpu_driver\b.*|(std(out|err)|output|out|err|log|\d+\.log)(\.(txt|log))?(\.\d+)?(\.gz)?")
_NAMELESS_FOLDERS = ("tpu_logs", "logs", "log", "tmp", "")
_NOT_LOGS = re.compile(r".*\.(pb|riegeli|db|sqlite3?|html|toml|py|sh|md|npy|npz|png|trace\.json(\.gz)?)")


@dataclass(frozen=True)
class RefusedStart:
    """A flag that stopped the start. `message` is libtpu's own; `xla-flags` is one that was put in ``XLA_FLAGS``."""

    name: str
    message: str
    kind: Literal["unknown", "illegal", "xla-flags"]


@dataclass(frozen=True, kw_only=True)
class HostLog:
    """One host. `starts` has each start of libtpu, oldest first; `damage` names files that were not read in full."""

    name: str
    starts: tuple[Start, ...] = ()
    rejected: tuple[RefusedStart, ...] = ()
    damage: tuple[str, ...] = ()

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
    damage: list[str] = field(default_factory=list)

    def read(self, blocks: Iterable[str]) -> None:
        """Read one file. A flood of one message is kept once in ten seconds, at its largest."""
        kept: dict[Origin, list[Clue]] = {}
        recent: dict[Origin, dict[tuple[str, str], int]] = defaultdict(dict)
        count = 0
        for origin, clue in read_clues(blocks):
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
            if (count := count + 1) > MAX_CLUES:
                raise OSError(f"only its first {MAX_CLUES:,} lines on flags and premap were read")

    @property
    def machines(self) -> list[str]:
        return [origin.machine for origin in self.clues if origin.machine and not origin.label]


def read_logs(paths: Sequence[Path]) -> list[HostLog]:
    """The hosts in these files and folders. A path that does not exist is an `InputError`."""
    sources: dict[Path, _Source] = defaultdict(_Source)
    for file in _files(paths):
        source = sources[_owner(file)]
        try:
            source.read(read_blocks(file))
        except READ_ERRORS as error:
            source.damage.append(f"{file}: {getattr(error, 'strerror', None) or error}")
    names = _names(sources)
    if len(telling := {owner: source for owner, source in sources.items() if source.clues}) > 1:
        names |= _names(telling)  # files with no line from libtpu must not lengthen the others' names
    return _hosts({names[owner]: source for owner, source in sources.items()})


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    """Each file once, however many links lead to it."""
    seen = set()
    for path in paths:
        if not path.exists():
            raise InputError(f"cannot read {path}: no such file or folder; name a log, or a folder such as TPU_LOG_DIR")
        for file in _below(path) if path.is_dir() else [path]:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file


def _below(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(parent, name) for name in sorted(names) if not _NOT_LOGS.fullmatch(name))
        yield from (file for file in files if file.is_file())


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
    for name, source in sources.items():
        if source.damage or not source.clues:
            clues.setdefault(name, [])
        shared = len(source.machines) > 1
        for origin, files in source.clues.items():
            clues[origin.label or (origin.machine if shared else "") or name] += files
    return [
        HostLog(
            name=name,
            starts=split_starts(clues[name]),
            rejected=_rejections(itertools.chain(*clues[name])),
            damage=tuple(sources[name].damage) if name in sources else (),
        )
        for name in sorted(clues, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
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

"""What a launch script or a manifest submits: the submit command or the JobSet, the job's script, and its flags."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from mxtune.errors import InputError
from mxtune.flags.flagset import FlagSet
from mxtune.flags.parse import HOLE
from mxtune.scripts.follow import Outcome, follow
from mxtune.scripts.kinds import read_embedded
from mxtune.scripts.reading import Files, Handover, Reading
from mxtune.scripts.shell.launchers import option_values
from mxtune.scripts.shell.script import read_shell
from mxtune.scripts.sources import read_script
from mxtune.scripts.text import Text, TooMuchWork

UNKNOWN = "UNKNOWN"  # the name that is shown for a hole which is no variable


@dataclass(frozen=True, kw_only=True)
class Submission:
    """In each string, ``${NAME}`` stands for what only running the file would tell.

    There is a submit command (`argv`), or a `manifest`, or neither: then the file is itself the job's `script`, or
    only sets flags. `flags` is None if the file sets none. `doubts` are sentences on what may be wrong or missing.
    """

    path: Path
    text: str
    argv: tuple[str, ...] = ()
    manifest: str = ""
    script: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)
    flags: FlagSet | None = None
    doubts: tuple[str, ...] = ()

    @property
    def tool(self) -> str:
        return self.argv[0].rpartition("/")[2].removesuffix(".py") if self.argv else ""

    def values(self, *options: str) -> list[str]:
        argv = [Text.made(word, 0) for word in self.argv]
        return [value.chars for value in option_values(argv, *options)] if argv else []

    def value(self, *options: str) -> str:
        """The last value of an option under any of its names; empty if it has none."""
        values = self.values(*options)
        return values[-1].strip() if values and not values[-1].startswith("--") else ""


def read_submission(path: Path) -> Submission:
    """The file is never run. Of several jobs that it submits, the last is taken."""
    _, text, kind = read_script(path)
    outcome = follow(path, text, kind)
    found = Submission(path=path, text=text, flags=_flags(outcome), doubts=tuple(_doubts(outcome)))
    if kind == "yaml":
        return replace(found, manifest=text)
    if kind != "shell":
        return found
    reading = Reading(Files(path, text), read_embedded)
    try:
        read_shell(reading, reading.files.main)
    except (TooMuchWork, RecursionError):
        raise InputError(
            f"{path} nests, loops or grows more than mxtune follows; give the submit command alone"
        ) from None
    if not reading.handovers:
        return replace(found, script=text)
    return _handed_over(found, reading, reading.handovers[-1])


def _handed_over(found: Submission, reading: Reading, last: Handover) -> Submission:
    def spelt(text: Text) -> str:
        def name(origin: int) -> str:
            outside = reading.outside_names.get(origin, "")
            return outside if outside.isidentifier() else UNKNOWN

        first, *rest = text.chars.split(HOLE)
        return first + "".join(f"${{{name(origin)}}}{after}" for origin, after in zip(text.holes(), rest, strict=True))

    doubts = list(found.doubts)
    jobs = {each.manifest.chars or tuple(each.argv) for each in reading.handovers}
    if len(jobs) > 1:
        where = reading.files.where(last.argv[0].at())
        doubts.append(f"{found.path} submits {len(jobs)} different jobs; this is the last, at {where}.")
    taken = {origin for word in (*last.argv, last.manifest) for origin in word.origins}
    assumed = sorted({name for name, default in reading.defaults if taken.intersection(default.origins)})
    if assumed:
        doubts.append(f"The script's own defaults were taken for {', '.join(assumed)}.")
    return replace(
        found,
        argv=() if last.manifest else tuple(map(spelt, last.argv)),
        manifest=spelt(last.manifest),
        script=spelt(last.script),
        variables={name: spelt(value) for name, value in last.environment.items()},
        doubts=tuple(doubts),
    )


def _flags(outcome: Outcome) -> FlagSet | None:
    """Where some are unknown or faulty, the others."""
    if not outcome.deliveries:
        return None
    return outcome.deliveries[-1].parsed.readable if outcome.flags is None else outcome.flags


def _doubts(outcome: Outcome) -> Iterator[str]:
    for finding in outcome.findings:
        if finding.rule == "unresolved":
            yield f"{finding.where}: {finding.message.rpartition(';')[0]}; add any that [baseline] lacks."
        elif finding.severity == "problem":
            yield f"{finding.where}: {finding.message}."

"""What libtpu's log lines mean: each line that matters becomes a `Clue`."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mxtune.profiles.logs.lines import Line, host_in, lines_with

_NEEDLES = (  # a plain search for these skips all other lines, far faster than the patterns could
    "argv[",
    "Running on machine",
    "Preallocated ",
    "NUMA nodes is",
    "tor peak usage",
    "llocator failed",
    "Allocator almost",
    "larger than max",
    " flag '",
    "in XLA_FLAGS",
)
_N = r"(\d{1,20})"
_POOL = rf"(?: Allocator Stats\. Total: {_N} Free: \d+ Peak: {_N})?"
_PATTERNS = {
    kind: re.compile(pattern)
    for kind, pattern in {
        "argument": rf"argv\[{_N}\]: '(.*(?=')|.*)",
        "machine": r"Running on machine: (\S+)",
        "pool": rf"Preallocated {_N} bytes with Mega[sS]cale",
        "numa": rf"Creating numa aware allocators, number of NUMA nodes is {_N}",
        "peak": rf"Mega[sS]cale allo(?:ca|ac)tor peak usage: {_N}",
        "failed": rf"(?:Allocator failed to allocate|from allocator failed\. Bytes): ?{_N}(?: bytes)?{_POOL}",
        "full": rf"Allocator almost full\.?{_POOL}",
        "too-large": rf"(?:Sent|Received) message larger than max(?: \({_N} vs)?",
        "unknown": r"(ERROR: Unknown command line flag '([^']*)'.*)",
        "illegal": r"(ERROR: (?:Illegal value '.*' specified|Missing the value|Negative form) .*?flag '([^']*)')",
        "xla-flags": r"(Unknown flags? in XLA_FLAGS: *-*(\w*).*)",
    }.items()
}
_HEADER = re.compile(r"[IWEF](?:\d{4})?(\d{4} \d\d:\d\d:\d+(?:\.\d+)?) +(\d+) \S+:\d+\] ")
_MESSAGE = re.compile(r"(?<!\S)(?:[\w.]*(?:Error|Exception):|RESOURCE_EXHAUSTED|CLIENT:|SERVER:|Retrying|Allocation)")
_ISO_TIME = re.compile(r"\d{4}-(\d\d)-(\d\d)[T ](\d\d:\d\d:\d\d)(?:\.(\d{1,6}))?")
_host_in = functools.lru_cache(maxsize=4096)(host_in)


class Clue(NamedTuple):
    """One line. `time` is ``mmdd hh:mm:ss.uuuuuu``; a line that has none takes that of the line before it."""

    time: str
    thread: str
    kind: str
    values: tuple[str, ...]

    def number(self, index: int = 0) -> int:
        return int(self.values[index] or 0)


class Origin(NamedTuple):
    """Whose line it is: the host in its prefix, and the machine in the last log header above it."""

    label: str
    machine: str


def read_clues(blocks: Iterable[str]) -> Iterator[tuple[Origin, Clue]]:
    machines: dict[str, str] = {}
    times: dict[str, str] = {}
    for line in lines_with(_NEEDLES, blocks):
        for kind, pattern in _PATTERNS.items():
            if match := pattern.search(line.text):
                prefix = line.text[: match.start()]
                header = _HEADER.search(prefix)
                label = line.host or _host_in(prefix[: header.start()] if header else _MESSAGE.split(prefix)[0])
                if kind == "machine":
                    machines[label] = match[1]
                    break
                times[label] = header[1] if header else _export_time(line) or times.get(label, "")
                values = tuple(value or "" for value in match.groups())
                yield (
                    Origin(label, machines.get(label, "")),
                    Clue(times[label], header[2] if header else "", kind, values),
                )
                break


def _export_time(line: Line) -> str:
    match = _ISO_TIME.match(line.time)
    return f"{match[1]}{match[2]} {match[3]}.{match[4] or '':0<6}" if match else ""

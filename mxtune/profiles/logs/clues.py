"""What libtpu's log lines mean: each line that matters becomes a `Clue`."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mxtune.profiles.logs import troubles
from mxtune.profiles.logs.lines import Ending, Line, host_in, lines_with
from mxtune.profiles.logs.needles import Wording, matches
from mxtune.profiles.logs.troubles import Said

_N = r"(\d{1,20})"
_POOL = rf"(?: Allocator Stats\. Total: {_N} Free: \d+ Peak: {_N})?"
WORDINGS = {
    "argument": Wording(rf"argv\[{_N}\]: '(.*(?=')|.*)", "argv["),
    "machine": Wording(r"Running on machine: (\S+)", "Running on machine"),
    "pool": Wording(rf"Preallocated {_N} bytes with Mega[sS]cale", "Preallocated "),
    "transport": troubles.WORDINGS["ready"],
    "numa": Wording(rf"Creating numa aware allocators, number of NUMA nodes is {_N}", "NUMA nodes is"),
    "peak": Wording(rf"Mega[sS]cale allo(?:ca|ac)tor peak usage: {_N}", "tor peak usage"),
    "failed": Wording(
        rf"(?:Allocator failed to allocate|from allocator failed\. Bytes): ?{_N}(?: bytes)?{_POOL}", "llocator failed"
    ),
    "full": Wording(rf"Allocator almost full\.?{_POOL}", "Allocator almost"),
    "too-large": Wording(rf"(?:Sent|Received) message larger than max(?: \({_N} vs)?", "larger than max"),
    "unknown": Wording(r"(ERROR: Unknown command line flag '([^']*)'.*)", "flag '"),
    "illegal": Wording(
        r"(ERROR: (?:Illegal value '.*' specified|Missing the value|Negative form) .*?flag '([^']*)')", "flag '"
    ),
    "xla-flags": Wording(r"(Unknown flags? in XLA_FLAGS: *-*(\w*).*)", "in XLA_FLAGS"),
}
_NEEDLES = [needle for wording in (*WORDINGS.values(), *troubles.WORDINGS.values()) for needle in wording.needles]
_HEADER = re.compile(r"[IWEF](?:\d{4})?(\d{4} \d\d:\d\d:\d+(?:\.\d+)?) +(\d+) \S+:\d+\] ")
_MESSAGE = re.compile(r"(?<!\S)(?:[\w.]*(?:Error|Exception):|RESOURCE_EXHAUSTED|CLIENT:|SERVER:|Retrying|Allocation)")
_RUNTIME_LINE = re.compile(r"\.(?:cc|h):\d+\] ")
_ISO_TIME = re.compile(r"\d{4}-(\d\d)-(\d\d)[T ](\d\d:\d\d:\d\d)(?:\.(\d{1,6}))?")
_REJECTIONS = ("unknown", "illegal", "xla-flags")
_LAST_LINES = 2000  # of a lone host: room for a traceback, and for what libtpu logs as it shuts down
_LONGEST_QUOTE = 4096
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


class LastLine(NamedTuple):
    """When a host last logged anything."""

    time: str


def read_clues(blocks: Iterable[str]) -> Iterator[tuple[Origin, Clue | Said | LastLine]]:
    reader, ending = _Reader(), Ending()
    for line in lines_with(_NEEDLES, blocks, ending):
        yield from reader.read(line)
    yield from reader.close(ending)


class _Reader:
    """One file. It remembers, for each host's label, the machine and the time of the last line."""

    def __init__(self) -> None:
        self._machines: dict[str, str] = {}
        self._times: dict[str, str] = {}
        self._trouble_times: dict[str, str] = {}  # apart, since hours may pass between a start and a trouble
        self._stopped = False  # by mxtune, so that what follows is no fault of the job's
        self._labels: set[str] = set()  # those seen before a line of libtpu's, which leaves no doubt

    def read(self, line: Line) -> Iterator[tuple[Origin, Clue | Said]]:
        clue = self._clue(line)
        if clue:
            yield clue
        is_final = clue and clue[1].kind in ("argument", *_REJECTIONS)
        trouble = None if is_final or self._stopped else troubles.find_trouble(line.text)
        if trouble:
            self._stopped = trouble[0] == "stopped"
            yield self._said(line, *trouble)

    def close(self, ending: Ending) -> Iterator[tuple[Origin, Said | LastLine]]:
        """Each host's last time, and the exception that ended it, if one did."""
        last = {host: _iso_time(time) for host, time in ending.times.items()}
        own_lines: dict[str, list[str]] = {}
        labels = {*self._labels, *self._times, *self._trouble_times} - {""}
        lines = ending.lines()
        if self._stopped:
            lines = lines[: lines.index(troubles.STOP_LINE)] if troubles.STOP_LINE in lines else []
        for text in lines if labels else lines[-_LAST_LINES:]:
            header = _HEADER.search(text, 0, 400)
            label = _host_in(text[: header.start()] if header else text[:200]) if labels else ""
            label = label if header or label in labels else ""
            last[label] = max(last.get(label, ""), header[1] if header else _iso_time(text[:200]))
            if not _RUNTIME_LINE.search(text):
                own_lines.setdefault(label, []).append(text)
        for label, texts in own_lines.items():
            raised = troubles.uncaught_exception(texts)
            if raised:
                yield self._origin(label), Said(last[label], "exception", raised[:_LONGEST_QUOTE], fatal=True)
        yield from ((self._origin(label), LastLine(time)) for label, time in last.items() if time)

    def _origin(self, label: str) -> Origin:
        return Origin(label, self._machines.get(label, ""))

    def _label(self, prefix: str, sure: bool) -> str:
        """Before a line with no header, the first word is a host only if the file's lines have such labels."""
        if sure:
            label = _host_in(prefix)
            self._labels.add(label)
            return label
        label = _host_in(_MESSAGE.split(prefix)[0])
        could_be_host = "" not in self._labels and any(map(str.isdigit, label))
        return label if label in self._labels or could_be_host else ""

    def _clue(self, line: Line) -> tuple[Origin, Clue] | None:
        for kind, match in matches(WORDINGS, line.text):
            prefix = line.text[: match.start()]
            header = _HEADER.search(prefix)
            label = line.host or self._label(prefix[: header.start()] if header else _MESSAGE.split(prefix)[0], True)
            if kind == "machine":
                self._machines[label] = match[1]
                return None
            self._times[label] = header[1] if header else _iso_time(line.time) or self._times.get(label, "")
            values = tuple(value or "" for value in match.groups())
            return self._origin(label), Clue(self._times[label], header[2] if header else "", kind, values)
        return None

    def _said(self, line: Line, kind: str, start: int, fatal: bool) -> tuple[Origin, Said]:
        header = _HEADER.search(line.text)
        if header and header.start() <= start:
            label = line.host or self._label(line.text[: header.start()], sure=True)
            time, text = header[1], line.text[header.end() :]
        else:
            label = line.host or self._label(line.text[:start], sure=False)
            time = _iso_time(line.time or line.text[: start + 1]) or self._trouble_times.get(label, "")
            text = line.text[start:] if label and not line.host else line.text
            text = _RUNTIME_LINE.split(text, maxsplit=1)[-1]
        if kind not in ("ready", "halted"):  # healthy jobs have such lines
            self._trouble_times[label] = time
        return self._origin(label), Said(time, kind, text.strip()[:_LONGEST_QUOTE], fatal)


def _iso_time(text: str) -> str:
    match = _ISO_TIME.search(text)
    return f"{match[1]}{match[2]} {match[3]}.{match[4] or '':0<6}" if match else ""

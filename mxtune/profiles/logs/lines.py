"""The few lines that matter out of a log of any size, with the host that a cluster's prefix or export gives them."""

import contextlib
import csv
import itertools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mxtune.profiles.logs.needles import Needles
from mxtune.profiles.text import strip_colours
from mxtune.units import MiB

_LONGEST_LINE = 64 << 10
_LONGEST_ENTRY = 4 * MiB

_TIME = re.compile(
    r"(?:(?:[A-Z][a-z]{2},? +){1,2}\d{1,2} +|\d{2,4}[-/]\d\d[-/]\d{2,4}[T _]?|\b[IWEF]\d{4} )?"
    r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z| ?[+-]\d\d:?\d\d| [A-Z]{1,3}T\b| UTC)?(?: 20\d\d\b)?"
    r"|(?<![\w.-])(?:\d+\.\d{3,}|1\d{9}|1\d{12})(?![.\d])"
)
_NOT_A_HOST = re.compile(r"(?i:std(?:out|err)|debug|default|info|notice|warn(?:ing)?|error|critical|fatal)|[IWEFP]")
_POD = re.compile(r"\[(?:pod/|resource\.labels\.pod_?[nN]ame: )([^/\]]+)")
_OTHER_LABEL = re.compile(r"\[resource\.labels\.[^\]]*\]")  # Cloud Logging's console shows these before a line
_A_NUMBER = r"[A-Za-z_]+ {0,2}[:=#]? {0,2}\d+\b(?![.-]\w)"  # such as "worker 1", "worker :1" or "rank=1"
_A_PLACE = rf"(?=(?i:slice|worker|host|node|task|rank|proc)){_A_NUMBER}"
_NUMBERED = re.compile(rf"{_A_NUMBER}(?:,? [A-Za-z]+ \d+\b|[\]\[ ,/|:]{{1,3}}{_A_PLACE})*")
_RAY = re.compile(r"\(.*?\bpid=(\d+)(?:, ip=([^,)]+))?.*?\)")
_RANK = re.compile(r"\s*(?:\[\d+,(\d+)\]<|\[?(\d+)\]?:)")

_ENTRY_START = re.compile(r'[\s,\[\]]*(?=\{\s*")')
_NEXT_ENTRY = re.compile(r"\n {0,4}\{")
_TEXT_KEYS = ("textPayload", "jsonPayload.message", "message", "MESSAGE", "msg", "log")
_TIME_KEYS = ("timestamp", "time")
_HOST_KEYS = (
    "resource.labels.pod_name",
    "kubernetes.pod_name",
    "labels.compute.googleapis.com/resource_name",
    "resource.labels.node_id",
    "resource.labels.instance_id",
    "_HOSTNAME",
    "hostname",
    "host",
)


class Line(NamedTuple):
    """`host` and `time` (ISO 8601) are set only where an export states them beside the text."""

    text: str
    host: str = ""
    time: str = ""


class Ending:
    """How a log ends: its last megabyte or two of plain text, and each host's newest entry in an export."""

    def __init__(self) -> None:
        self.blocks: deque[str] = deque(maxlen=3)
        self.times: dict[str, str] = {}

    def lines(self) -> list[str]:
        text = strip_colours("\n".join(block[-MiB:] for block in self.blocks))
        return [line for line in text.split("\n") if line.strip()]


def lines_with(needles: Sequence[str], blocks: Iterable[str], ending: Ending) -> Iterator[Line]:
    """Each line that holds one of `needles`, without colour codes, from plain text or a Cloud Logging export."""
    sought = Needles(needles)
    for entry in _entries(needles, blocks):
        if isinstance(entry, str):
            if entry:
                ending.blocks.append(entry)
            yield from map(Line, sought.lines(entry))
            continue
        host = "-".join(filter(None, (_first(entry, _HOST_KEYS), _first(entry, ["resource.labels.worker_id"]))))
        time = _first(entry, _TIME_KEYS)
        ending.times[host] = max(time, ending.times.get(host, ""))
        yield from (Line(text, host, time) for text in sought.lines(_first(entry, _TEXT_KEYS)))


def lines_of(blocks: Iterable[str]) -> Iterator[str]:
    """All of a log's text, in pieces of whole lines. An export's entries are put in the order of their times."""
    timed = []
    for entry in _entries(["Payload"], blocks):
        if isinstance(entry, str):
            yield entry
        else:  # a job's own JSON may have no text but its figures
            timed.append((_first(entry, _TIME_KEYS), _first(entry, _TEXT_KEYS) or json.dumps(entry)))
    timed.sort(key=lambda entry: entry[0])
    yield from (text for _, text in timed)


def _entries(needles: Sequence[str], blocks: Iterable[str]) -> Iterator[Mapping[str, Any] | str]:
    rest = iter(blocks)
    head = next(rest, "")
    blocks = itertools.chain([head], rest)
    if _ENTRY_START.match(head):
        return _json_entries(blocks)
    if re.match(r"---\r?\n(httpRequest|insertId|jsonPayload|labels|logName|resource|textPayload):", head):
        return _yaml_entries(needles, blocks)
    if re.match(r'([\w./"-]+,)*"?(textPayload|jsonPayload\.message)"?(,[\w./"-]+)*\r?\n', head[:_LONGEST_LINE]):
        return _csv_entries(blocks)
    return _whole_lines(blocks)


def host_in(prefix: str) -> str:
    """The host that the start of a line names, as kubectl, Ray, srun, mpirun, pdsh or syslog write it; or ``""``."""
    if match := _POD.search(prefix):
        return match[1]
    if match := _RAY.search(prefix):
        return match[2] or f"pid {match[1]}"
    prefix = _TIME.sub(" ", _OTHER_LABEL.sub(" ", prefix))
    if match := _RANK.match(prefix):
        return f"task {int(match[1] or match[2])}"
    for word in re.finditer(r"\w[\w.@/=-]*", prefix):
        if not _NOT_A_HOST.fullmatch(word[0]):
            numbered = _NUMBERED.match(prefix, word.start())
            is_more = numbered and numbered.end() > word.end()
            return " ".join(re.findall(r"\w+", numbered[0])) if numbered and is_more else word[0]
    return ""


def _whole_lines(blocks: Iterable[str]) -> Iterator[str]:
    """The same text, cut only at line ends. What is copied from a web page has no-break spaces."""
    carried = ""
    for block in blocks:
        text = carried + block.replace("\r", "\n").replace("\xa0", " ")
        whole, _, carried = text.rpartition("\n")
        if len(carried) > _LONGEST_LINE:
            whole, carried = f"{whole}\n{carried}", ""
        yield whole
    yield carried


def _json_entries(blocks: Iterator[str]) -> Iterator[Mapping[str, Any] | str]:
    """The objects of a JSON array, or of one object a line. What is not JSON comes out as text."""
    decoder = json.JSONDecoder(strict=False)
    text, at, more = "", 0, True
    while more or at < len(text):
        if more and len(text) - at < _LONGEST_ENTRY:
            block = next(blocks, None)
            text, at, more = text[at:] + (block or ""), 0, block is not None
            continue
        if opening := _ENTRY_START.match(text, at):
            with contextlib.suppress(ValueError, RecursionError):  # cut short, or too large for a log entry
                entry, at = decoder.raw_decode(text, opening.end())
                page = entry.get("entries")  # as Cloud Logging's API answers
                yield from (each for each in page if isinstance(each, dict)) if isinstance(page, list) else [entry]
                continue
        following = _NEXT_ENTRY.search(text, opening.end() if opening else at + 1)
        end = following.start() if following else text.rfind("\n", at) + 1 or len(text)
        yield text[at:end].replace("\r", "\n")
        at = end


def _yaml_entries(needles: Sequence[str], blocks: Iterable[str]) -> Iterator[Mapping[str, Any] | str]:
    """What ``gcloud logging read`` prints by default. Only documents that may hold a needle are parsed."""
    import yaml

    words = [max(needle.split(), key=len) for needle in needles]  # YAML folds long lines at their spaces
    carried = ""
    for block in itertools.chain(blocks, ["\n---\n"]):
        *documents, carried = re.split(r"\n---\r?\n", carried[-_LONGEST_ENTRY:] + block)
        for document in documents:
            if any(word in document for word in words):
                try:
                    entry = yaml.load(document, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
                except yaml.YAMLError:
                    entry = None
                yield entry if isinstance(entry, dict) else document


def _csv_entries(blocks: Iterable[str]) -> Iterator[Mapping[str, Any] | str]:
    rows = csv.DictReader(line + "\n" for block in _whole_lines(blocks) for line in block.split("\n"))
    try:
        yield from rows
    except csv.Error as error:
        raise OSError(f"its CSV is damaged ({error})") from None


def _first(entry: Mapping[str, Any], keys: Sequence[str]) -> str:
    """The first of these dotted keys that holds text, in a flat or a nested entry."""
    for key in keys:
        value = entry.get(key)
        if value is None and "." in key:
            outer, _, inner = key.partition(".")
            value = _first(entry[outer], [inner]) if isinstance(entry.get(outer), dict) else None
        if value and isinstance(value, str):
            return value
    return ""

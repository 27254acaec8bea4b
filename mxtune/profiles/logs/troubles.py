"""The lines that a job logs when it hangs or dies, and whether each is the host's own fault or news of another's.

Wording varies by release, so the patterns are short parts of the lines.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from mxtune.profiles.logs.digests import DETAIL, HEADLINE, LISTED_WORKER, Culprit, read_digest
from mxtune.profiles.logs.needles import Wording, matches

STOP_LINE = "[mxtune stopped the job here]"  # what a job says of its own stopping is no fault
TRANSPORT_READY = "MegaScale transport init succeeded"
EXIT_REPORT = r"\bEXIT_CODE=(?!143\b)[1-9]\d*"  # as xpk's wrapper prints it; 143 is a request to stop
FATAL_HEADER = r"(?:F(?:\d{4})?\d{4} \d\d:\d\d:\d+(?:\.\d+)? +\d+|\d: F) \S+:\d+\] "

TroubleKind = Literal[
    "digest",  # the coordinator's account of a hang
    "slice",  # a slice failed
    "fatal",  # a FATAL line of the host's own
    "signal",  # it died of a signal, and did not say why
    "exception",  # its output ends in a Python traceback
    "waited",  # it timed out on its peers
    "sflag",  # one of its cores timed out
    "echo",  # it saw a peer go
    "no-digest",  # the coordinator could not collect the hosts' states
    "busy",  # another process has the TPU
    "start-up",  # a deadline passed before MegaScale was up
]

ECHO = re.compile(  # what a process says when a peer has gone
    r"connection (?:closed|reset) by (?:peer|remote)|socket closed|broken pipe|another task (?:died|has crashed)"
    r"|stopped sending heartbeats|detected fatal errors|tasks? (?:is|are) unhealthy|connection refused"
    r"|Aborting the coordinator|coordinator (?:is|has|was) (?:been )?(?:shut ?down|unreachable)"
    r"|MXLA error on another device|Timebomb for MegaScale|Megascale hang detected",
    re.IGNORECASE,
)
TPU_BUSY = r"TPU is already in use|libtpu.{0,20}lockfile|/dev/(?:vfio|accel).{0,200}(?:resource busy|already in use)"

_KINDS: dict[str, TroubleKind] = {kind: kind for kind in get_args(TroubleKind)}
WORDINGS = {  # the first that matches says what a line is
    "stopped": Wording(re.escape(STOP_LINE), STOP_LINE),
    "ready": Wording(TRANSPORT_READY, TRANSPORT_READY),
    "digest": Wording(HEADLINE, "Megascale detects", "halted with"),
    "detail": Wording(DETAIL, "ause: ", "orkers:", " are:", "Example hosts"),
    "slice": Wording(
        r"(?:Detected failure )?SLICE_FAILURE_[A-Z]|MaybeInitializeSliceBuilder failed.*START_SESSION"
        r"|Session (?:master detected|manager lost connection|is failing due to)",
        *("SLICE_FAILURE_", "SliceBuilder", "Session "),
    ),
    "waited": Wording(
        r"(?:DEADLINE_EXCEEDED: )?Megascale (?:hang detected|HANG_DETECTED)", "Megascale hang", "Megascale HANG"
    ),
    "sflag": Wording(r"Wait timeout on sflag|Sflag wait timeout on op", "imeout on"),
    "no-digest": Wording(r"TpuDiagnosticCoordinator::HarvestTelemetry failed", "HarvestTelemetry"),
    "echo": Wording(
        r"Aborting the coordinator|(?:ABORTED: )?Runtime cancelled the launch due to detected MXLA error"
        r"|WatchDog Timebomb for MegaScale cancellation",
        *("Aborting the coordinator", "MXLA error", "Timebomb for"),
    ),
    "busy": Wording(f"(?i:{TPU_BUSY})", "already in use", "lockfile", "/dev/"),
    "start-up": Wording(
        r"DEADLINE_EXCEEDED|CoordinationService/RegisterTask|Failed to establish SliceBuilder"
        r"|TPU initialization failed.*(?:Failed to connect|[Tt]imed out)",
        *("DEADLINE_EXCEEDED", "RegisterTask", "SliceBuilder", "TPU initialization"),
    ),
    # Some exports drop the header.
    "fatal": Wording(rf"{FATAL_HEADER}|^Check failed: ", "F0", "F1", "F20", ": F ", "Check failed"),
    "signal": Wording(
        r"\*\*\* SIG(?:ABRT|SEGV|BUS|ILL|FPE)\b|Fatal Python error: |terminate called "
        r"|(?:Aborted|Bus error|Illegal instruction) +\(core dumped\)|Segmentation fault(?: +\(core dumped\)|  |$)"
        rf"|(?<=\d )Killed  .*python|(?<!\S)Killed$|OOMKilled|Out of memory: Killed process|{EXIT_REPORT}",
        *("*** SIG", "Fatal Python", "terminate called", "core dumped", "Segmentation fault", "Killed", "EXIT_CODE="),
    ),
    # A worker and its error, or a worker alone, if a digest is above it.
    "halted": Wording(rf"(?:^ *|(?<=  ))(?:\S+ : \S|{LISTED_WORKER})", " : ", "-task"),
}
_FATAL = re.compile(rf"{FATAL_HEADER}|Aborting the coordinator|Timebomb for MegaScale")
_MILD = re.compile(r"[IW]\d{4,8} \d\d:\d\d:\d\d")
_SLICE_CAUSES = {
    "detected TPU session error": "CHIP_DRIVER_ERROR",
    "zero as chip id": "INIT_ERROR",
    "lost connection": "WORKER_UNAVAILABLE",
    "error injected": "SW_INJECT_ERROR",
    "START_SESSION": "START_SESSION",
}
_SLICE_KIND = re.compile(r"SLICE_FAILURE_([A-Z_]+)")
_SLICE_WORKER = re.compile(r"from worker(?: with address:?)? (\S+?)[.,;]?(?:\s|$)")

_TRACEBACK = "Traceback (most recent call last)"
_RAISED = re.compile(r"(?<![\w.])(?:\w+\.)*\w*(?:Error|Exception)(?:: .*|$)")
_CHAINED = re.compile(r"During handling of the above|was the direct cause of")
_CAUGHT = re.compile(r"Exception (?:ignored|in thread)|atexit|\b(?:WARNING|ERROR)\b(?!: Accessing)|[WE]\d{4} \d\d:")
_LAST_WORDS = 8  # lines that may follow an exception: the rest of its message, and a wrapper's farewell


class Said(NamedTuple):
    """A line of one of `WORDINGS`' kinds. `time` is ``mmdd hh:mm:ss.uuuuuu``, or empty."""

    time: str
    kind: str
    text: str
    fatal: bool


@dataclass(frozen=True, kw_only=True)
class Trouble:
    """`fatal` lines end their process. A digest and a slice failure have a `cause`, and may name `culprits`."""

    kind: TroubleKind
    time: str
    line: str
    fatal: bool = False
    cause: str = ""
    culprits: tuple[Culprit, ...] = ()
    unnamed: int = 0  # further devices that a digest counts and does not name
    errors: tuple[str, ...] = ()  # those that a digest quotes from the workers that halted


def find_trouble(text: str) -> tuple[str, int, bool] | None:
    """A line's kind, where the telling part starts, and whether it is fatal."""
    for kind, match in matches(WORDINGS, text):
        if kind == "start-up" and _MILD.search(text, 0, match.start()):
            return None  # a retry
        return kind, match.start(), kind in ("fatal", "signal") or bool(_FATAL.search(text))
    return None


def uncaught_exception(lines: Sequence[str]) -> str | None:
    """The exception that ended a Python process, from the last lines that the job itself printed."""
    starts = [at for at, line in enumerate(lines) if _TRACEBACK in line]
    if not starts:  # a log that was cut or filtered may have kept only the runtime's error
        raised = _RAISED.search(lines[-1]) if lines else None
        return raised[0] if raised and re.search("(?:Xla|Jax)RuntimeError: ", raised[0]) else None
    last = first = starts.pop()
    while starts and _CHAINED.search(lines[first - 1]):
        first = starts.pop()
    if first and _CAUGHT.search(lines[first - 1]):
        return None
    for at in range(last + 1, len(lines)):
        raised = _RAISED.search(lines[at])
        if raised and not re.search(r"\b(?:raise|except)\b", lines[at][: raised.start()]):
            return raised[0] if _is_the_end(raised[0], lines[at + 1 :]) else None
    return None


def _is_the_end(raised: str, lines: Sequence[str]) -> bool:
    """A job that goes on prints its progress, which has numbers in it. But so has XLA's long report on memory."""
    if "RESOURCE_EXHAUSTED" in raised:
        return not any(re.search(r"(?i)\bstep\b", line) for line in lines)
    goes_on = any(re.search(r"\d", line) and not re.search(r"(?i)exit|\bend\b", line) for line in lines)
    return len(lines) <= _LAST_WORDS and not goes_on


def gather_troubles(files: Iterable[Sequence[Said]]) -> tuple[Trouble, ...]:
    """One host's troubles, oldest first. A line that several of its files repeat counts once."""
    ordered = [_oldest_first(lines) for lines in files if lines]
    stopped = [lines for lines in ordered if any(line.kind == "stopped" for line in lines)]
    found: dict[tuple[str, str, str], Trouble] = {}
    for lines in stopped or ordered:  # only the output shows what came before the stop
        for trouble in _troubles_in(lines):
            found.setdefault((trouble.kind, trouble.time, trouble.line), trouble)
    troubles = list(found.values())
    if all(trouble.time for trouble in troubles):
        troubles.sort(key=lambda trouble: trouble.time)
    return _without_aftermath(troubles)


def _oldest_first(lines: Sequence[Said]) -> Sequence[Said]:
    times = [line.time for line in lines if line.time]
    falls = sum((later < earlier) - (later > earlier) for earlier, later in itertools.pairwise(times))
    return lines[::-1] if falls > 0 else lines


def _troubles_in(lines: Sequence[Said]) -> list[Trouble]:
    troubles: list[Trouble] = []
    digests: list[list[Said]] = []
    strays: list[Said] = []  # details above any headline, as in a log that is cut, or newest first
    is_up = False
    for line in lines:
        match line.kind:
            case "busy" | "start-up" if is_up and not line.fatal:
                pass
            case "ready":
                is_up = True
                troubles = [each for each in troubles if each.fatal or each.kind not in ("busy", "start-up")]
            case "digest":
                digests.append([line])
            case "halted" if digests and _follows_closely(line, digests[-1]):
                digests[-1].append(line)
            case "detail":
                (digests[-1] if digests else strays).append(line)
            case "slice":
                troubles.append(_slice_failure(line))
            case "fatal" | "exception" if ECHO.search(line.text):
                troubles.append(Trouble(kind="echo", time=line.time, line=line.text, fatal=line.fatal))
            case kind if kind in _KINDS:
                troubles.append(Trouble(kind=_KINDS[kind], time=line.time, line=line.text, fatal=line.fatal))
    if digests and len(digests[0]) == 1:
        digests[0] += strays
    elif not digests and any("Potential culprit workers" in line.text for line in strays):
        digests = [strays]
    return [*map(_digest, digests), *troubles]


def _follows_closely(line: Said, digest: Sequence[Said]) -> bool:
    """Many lines have the form of a worker and its error. The digest's own come before its other details."""
    return line.time[:13] == digest[0].time[:13] and not any(each.kind == "detail" for each in digest)


def _digest(lines: Sequence[Said]) -> Trouble:
    digest = read_digest([line.text for line in lines])
    headline = lines[0]
    return Trouble(
        kind="digest",
        time=headline.time,
        line=headline.text,
        fatal=headline.fatal,
        cause=digest.cause,
        culprits=digest.culprits,
        unnamed=digest.unnamed,
        errors=digest.errors,
    )


def _slice_failure(line: Said) -> Trouble:
    kind, worker = _SLICE_KIND.search(line.text), _SLICE_WORKER.search(line.text)
    implied = next((cause for words, cause in _SLICE_CAUSES.items() if words in line.text), "UNKNOWN")
    return Trouble(
        kind="slice",
        time=line.time,
        line=line.text,
        fatal=line.fatal,
        cause=kind[1] if kind else implied,
        culprits=(Culprit(host=worker[1]),) if worker else (),
    )


def _is_only_a_status(trouble: Trouble) -> bool:
    return re.match(EXIT_REPORT, trouble.line) is not None


def _without_aftermath(troubles: Sequence[Trouble]) -> tuple[Trouble, ...]:
    """A signal or an exception tells nothing new of a host that has said why it ends."""
    explained = any(each.fatal and each.kind not in ("signal", "exception") for each in troubles)
    told_of_others = any(each.kind in ("waited", "echo", "digest", "slice") for each in troubles)
    kept: list[Trouble] = []
    for trouble in sorted(troubles, key=_is_only_a_status):
        if trouble.kind in ("signal", "exception"):
            if explained:
                continue
            explained = True
            kept.append(replace(trouble, kind="echo") if told_of_others else trouble)
        else:
            kept.append(trouble)
    return tuple(kept)

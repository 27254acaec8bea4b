"""How one host ended: its exit, its last words, and the troubles in its logs."""

import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from mxtune.engines.output import RUNTIME_LOG_LINE, last_lines
from mxtune.jobs import HostResult
from mxtune.profiles.logs import Culprit, HostLog, read_logs
from mxtune.profiles.logs.troubles import ECHO, STOP_LINE, TPU_BUSY
from mxtune.results import Failure, FailureKind
from mxtune.worker import status

PIECE_TOO_LARGE = "Sent message larger than max"  # libtpu then retries until it is killed
LONGEST_QUOTE = 300
_TAIL_LINES = 20
_REJECTION = re.compile(
    r"ERROR: ((?:Unknown command line flag|Illegal value '.*' specified for flag|Missing the value for the flag"
    r"|Negative form .* flag) '[^']*')"
)
_XLA_FLAGS = re.compile(r"Unknown flags? in XLA_FLAGS: *(.*)")
_BUSY = re.compile(
    rf"{TPU_BUSY}|address already in use|EADDRINUSE|Failed to add port to server|Failed to start RPC server",
    re.IGNORECASE,
)
_NEWS_OF_OTHERS = ("waited", "echo", "digest", "slice")
_MEGASCALE_ERROR = re.compile(r"\bmegascale\b(?!/).*\b(?:error|hang).*", re.IGNORECASE)
_EXCEPTION = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception)(?::|$)")
_NOISE = re.compile(  # what healthy runs print too
    r"Accessing retired flag|mean_latency is deprecated|Unknown experiment|Too many pending sends|^\[libtpu\] init:"
    r"|^mxtune-worker: (?:at \d|joined)|^Tip: For better libtpu|^ Load balancing policy|^WARNING: (?:All log|Logging)"
)
_STACK_FRAME = re.compile(r"\s*(?:PC: )?@ +0x|\*\*\* |https://symbolize|.*(?:coredump_hook|process_state)\.cc")


class HostEnd:
    """How one host ended, and its last words. Only they are kept, so that many talkative hosts cost little."""

    def __init__(self, result: HostResult) -> None:
        self.result, self.name = result, result.host.name
        self.signal = _signal(result)
        lines = last_lines(result.output, signalled=result.ending != "exited" or bool(self.signal))
        if STOP_LINE in lines:
            lines = lines[: lines.index(STOP_LINE)]
        self.log = _log_of(result)
        progress = _last(status.PROGRESS_LINE, lines)
        self.stage, self.doing = (int(progress[1]), progress[2]) if progress else (-1, "")
        self.too_large = any(PIECE_TOO_LARGE in line for line in lines)
        self.caught_sigterm = any("SIGTERM caught at" in line for line in lines)  # by jax's preemption service
        self.rejections = list(dict.fromkeys(found[1] for found in map(_REJECTION.search, lines) if found))
        self.xla_flags = _last(_XLA_FLAGS, lines)
        self.error = _last(status.ERROR_LINE, lines)
        telling = [line for line in lines if _tells(line)]
        self.tail = tuple(line[: 4 * LONGEST_QUOTE] for line in telling[-_TAIL_LINES:])
        self.complaint = _last(_MEGASCALE_ERROR, telling)
        self.death = next((trouble for trouble in self.log.troubles if trouble.fatal), None)
        self.cause = self.error[2] if self.error else _cause(telling)
        if self.death and self.death.kind not in ("signal", "exception") and not self.error:
            self.cause = self.death.line[:LONGEST_QUOTE]

    @property
    def crashed(self) -> bool:
        return self.result.ending == "exited" and self.result.exit_code != 0

    @property
    def echoes(self) -> bool:
        """It only waited for a peer, or saw one go."""
        kinds = {trouble.kind for trouble in self.log.troubles}
        return bool(ECHO.search(self.cause)) or ("fatal" not in kinds and not kinds.isdisjoint(_NEWS_OF_OTHERS))

    def is_named_by(self, culprit: Culprit) -> bool:
        host = self.result.host
        names = (culprit.host, culprit.host.partition(":")[0], culprit.host.partition(".")[0])
        return host.name in names or host.address in names or culprit.place == (host.slice_id, host.worker_id)

    @property
    def where(self) -> str:
        return f"{self.name} (slice {self.result.host.slice_id})"

    def rejected(self, libtpu: str | None) -> Failure:
        if self.xla_flags and not self.rejections:
            fix = "libtpu's flags belong in LIBTPU_INIT_ARGS"
            return self.failure("rejected", f"XLA on {self.name} does not know {self.xla_flags[1]} in XLA_FLAGS; {fix}")
        return replace(rejection_by(libtpu, self.name, self.rejections), log_tail=self.tail)

    def failure(self, kind: FailureKind, message: str, unexplained: bool = False) -> Failure:
        return Failure(kind=kind, message=message, host=self.name, log_tail=self.tail, unexplained=unexplained)

    def busy_line(self) -> str | None:
        """Only the cause of death counts: a job may well warn of a taken port, carry on, and die of something else."""
        errors = [line for line in self.tail if line.startswith(("E", "F")) and RUNTIME_LOG_LINE.match(line)]
        lines = [self.cause] if _EXCEPTION.match(self.cause) else [self.cause, *errors]
        return next((line.strip()[:LONGEST_QUOTE] for line in lines if _BUSY.search(line)), None)

    def manner(self) -> str:
        if not self.crashed:
            return "died, though its exit status hides that" if self.result.ok else "failed"
        number = self.signal
        if not number:
            return f"exited with status {self.result.exit_code}"
        name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
        return f"was ended by {name}" + (", as happens when memory runs out" if number == signal.SIGKILL else "")


def rejection_by(libtpu: str | None, host: str, reasons: Sequence[str]) -> Failure:
    """`reasons` are libtpu's own messages."""
    library = f"libtpu {libtpu}" if libtpu else "libtpu"
    message = f"{library} on {host} rejected the flags: {'; '.join(' '.join(reason.split()) for reason in reasons)}"
    return Failure(kind="rejected", message=message, host=host)


def _log_of(result: HostResult) -> HostLog:
    """What its output and its log files say together, whatever labels the job puts before its lines."""
    files = [result.output, *sorted(result.output.parent.glob("tpu_driver*"))]
    logs = read_logs([file for file in files if file.is_file()])
    troubles = sorted((trouble for log in logs for trouble in log.troubles), key=lambda trouble: trouble.time or "~")
    return HostLog(
        name=result.host.name,
        starts=tuple(start for log in logs for start in log.starts),
        troubles=tuple(troubles),
        last_time=max((log.last_time for log in logs), default=""),
    )


def _last(pattern: re.Pattern[str], lines: Sequence[str]) -> re.Match[str] | None:
    return next(filter(None, map(pattern.search, reversed(lines))), None)


def _tells(line: str) -> bool:
    logged = RUNTIME_LOG_LINE.match(line)
    return not (logged and logged[1] == "I") and not _NOISE.search(line) and not _STACK_FRAME.match(line)


def _cause(lines: Sequence[str]) -> str:
    """The line that best says why a process ended: a fatal log line, else an exception, else the last."""
    logged = [found for found in map(RUNTIME_LOG_LINE.match, lines) if found]
    fatal = [found[2] for found in logged if found[1] == "F"]
    own = [line for line in lines[-_TAIL_LINES:] if not RUNTIME_LOG_LINE.match(line)]
    raised = [line for line in own if _EXCEPTION.match(line)]
    errors = [found[2] for found in logged if found[1] == "E"]
    return "".join(fatal[:1] or raised[-1:] or own[-1:] or errors[-1:]).strip()[:LONGEST_QUOTE]


def _signal(result: HostResult) -> int:
    """The signal that ended a process, or its shell's child; 0 if none did."""
    code = result.exit_code or 0
    return -code if code < 0 else code - 128 if 128 < code < 160 else 0

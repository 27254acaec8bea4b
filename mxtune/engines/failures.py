"""Why a job failed, told the same way for every launcher and engine."""

import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from mxtune.diagnose import causes
from mxtune.diagnose.triage import Incident, triage
from mxtune.engines.output import RUNTIME_LOG_LINE, last_lines, read_output
from mxtune.flags.table import CHUNK_SIZE, PIECE_LIMIT, SHARD_SIZE
from mxtune.jobs import HostResult, JobResult
from mxtune.naming import name_some
from mxtune.profiles.logs import Culprit, HostLog, read_logs
from mxtune.profiles.logs.troubles import ECHO, STOP_LINE, TPU_BUSY
from mxtune.results import Failure, FailureKind
from mxtune.units import format_size
from mxtune.worker import status

PIECE_TOO_LARGE = "Sent message larger than max"  # libtpu then retries until it is killed

_TAIL_LINES = 20
_LONGEST_QUOTE = 300
_WORKER_KINDS: dict[str, FailureKind] = {
    "wrong-result": "wrong-result",
    "not-multislice": "not-multislice",
    "cluster": "cluster",
}
_REJECTION = re.compile(
    r"ERROR: ((?:Unknown command line flag|Illegal value '.*' specified for flag|Missing the value for the flag"
    r"|Negative form .* flag) '[^']*')"
)
_XLA_FLAGS = re.compile(r"Unknown flags? in XLA_FLAGS: *(.*)")
_BUSY = re.compile(
    rf"{TPU_BUSY}|address already in use|EADDRINUSE|Failed to add port to server|Failed to start RPC server",
    re.IGNORECASE,
)
_ON_THE_CPU = "falling back to cpu"
_DOES_NOT_FIT = re.compile(r"RESOURCE_EXHAUSTED.*(?:hbm|vmem)", re.IGNORECASE)  # the compiler's, so it would recur
_MEGASCALE_ERROR = re.compile(r"\bmegascale\b(?!/).*\b(?:error|hang).*", re.IGNORECASE)
_EXCEPTION = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception)(?::|$)")
_NOISE = re.compile(  # what healthy runs print too
    r"Accessing retired flag|mean_latency is deprecated|Unknown experiment|Too many pending sends|^\[libtpu\] init:"
    r"|^mxtune-worker: (?:at \d|joined)|^Tip: For better libtpu|^ Load balancing policy|^WARNING: (?:All log|Logging)"
)
_STACK_FRAME = re.compile(r"\s*(?:PC: )?@ +0x|\*\*\* |https://symbolize|.*(?:coredump_hook|process_state)\.cc")


def classify(result: JobResult, libtpu: str | None = None, mid_run: bool = False) -> Failure | None:
    """None if the job ended well. `libtpu` is the hosts' version, and `mid_run` says that it had printed a step."""
    if result.ok:
        return None
    ends = [_End(host) for host in result.hosts]
    incidents = triage([end.log for end in ends])
    failure = (
        _refused(ends, libtpu)
        or _taken_away(ends)
        or _piece_too_large(ends)
        or _lost_to_the_cluster(ends, incidents, mid_run)
        or _first_crash(ends, incidents)
        or (_not_joined(ends) if result.timed_out == "start" else _hang(ends))
    )
    return replace(failure, mid_run=mid_run)


def hidden_failure(hosts: Sequence[HostResult], libtpu: str | None, mid_run: bool) -> Failure | None:
    """A failure that no exit status shows, as when a job's output is piped into another program."""
    ends = [_End(host) for host in hosts]
    rejecting = [end for end in ends if end.rejections or end.xla_flags]
    if rejecting and not mid_run:
        return rejecting[0].rejected(libtpu)
    incidents = triage([end.log for end in ends])
    failure = (
        _ran_without_its_tpu(ends, mid_run)
        or _lost_to_the_cluster(ends, incidents, mid_run)
        or _first_crash(ends, incidents)
    )
    return failure and replace(failure, mid_run=mid_run)


def failure_in_logs(logs: Sequence[HostLog], mid_run: bool) -> Failure | None:
    """How a launch failed of which only the logs are left."""
    for log in logs:
        if log.rejected and not mid_run:
            return rejection_by(None, log.name, [each.message for each in log.rejected])
    incidents = triage(logs)
    if not incidents:
        return None
    lost = _fault_of_the_cluster(incidents, mid_run)
    failure = _told_by(lost or incidents[0], lost=bool(lost))
    return replace(failure, mid_run=mid_run)


def host_failure(kind: FailureKind, message: str, host: HostResult) -> Failure:
    return _End(host).failure(kind, message)


def rejection_by(libtpu: str | None, host: str, reasons: Sequence[str]) -> Failure:
    """`reasons` are libtpu's own messages."""
    library = f"libtpu {libtpu}" if libtpu else "libtpu"
    message = f"{library} on {host} rejected the flags: {'; '.join(' '.join(reason.split()) for reason in reasons)}"
    return Failure(kind="rejected", message=message, host=host)


class _End:
    """How one host ended, and its last words. Only they are kept, so that many talkative hosts cost little."""

    def __init__(self, result: HostResult) -> None:
        self.result, self.name = result, result.host.name
        lines = last_lines(result.output, signalled=result.ending != "exited" or bool(_signal(result)))
        if STOP_LINE in lines:
            lines = lines[: lines.index(STOP_LINE)]
        self.log = _log_of(result)
        progress = _last(status.PROGRESS_LINE, lines)
        self.stage, self.doing = (int(progress[1]), progress[2]) if progress else (-1, "")
        self.too_large = any(PIECE_TOO_LARGE in line for line in lines)
        self.caught_sigterm = any("SIGTERM caught at" in line for line in lines)  # by jax's preemption service
        self.rejections = list(dict.fromkeys(found[1] for line in lines if (found := _REJECTION.search(line))))
        self.xla_flags = _last(_XLA_FLAGS, lines)
        self.error = _last(status.ERROR_LINE, lines)
        telling = [line for line in lines if _tells(line)]
        self.tail = tuple(line[: 4 * _LONGEST_QUOTE] for line in telling[-_TAIL_LINES:])
        self.complaint = _last(_MEGASCALE_ERROR, telling)
        self.death = next((trouble for trouble in self.log.troubles if trouble.fatal), None)
        self.cause = self.error[2] if self.error else _cause(telling)
        if self.death and self.death.kind not in ("signal", "exception") and not self.error:
            self.cause = self.death.line[:_LONGEST_QUOTE]

    @property
    def crashed(self) -> bool:
        return self.result.ending == "exited" and self.result.exit_code != 0

    @property
    def echoes(self) -> bool:
        """It only waited for a peer, or saw one go."""
        kinds = {trouble.kind for trouble in self.log.troubles}
        return bool(ECHO.search(self.cause)) or ("fatal" not in kinds and not kinds.isdisjoint(("waited", "echo")))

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
    logged = [found for line in lines if (found := RUNTIME_LOG_LINE.match(line))]
    fatal = [found[2] for found in logged if found[1] == "F"]
    own = [line for line in lines[-_TAIL_LINES:] if not RUNTIME_LOG_LINE.match(line)]
    raised = [line for line in own if _EXCEPTION.match(line)]
    errors = [found[2] for found in logged if found[1] == "E"]
    return "".join(fatal[:1] or raised[-1:] or own[-1:] or errors[-1:]).strip()[:_LONGEST_QUOTE]


def _refused(ends: Sequence[_End], libtpu: str | None) -> Failure | None:
    """What would happen again, whatever else went wrong meanwhile."""
    for end in ends:
        if end.result.ending == "mismatch":
            fix = "correct [cluster] slices, or the variable if it is stale"
            return end.failure("not-multislice", f"{end.name}: {end.result.detail}; {fix}")
        if end.result.ending == "unstartable":
            return end.failure("crashed", f"could not start on {end.name}: {end.result.detail}")
        if end.crashed and (end.rejections or end.xla_flags):
            return end.rejected(libtpu)
    return None


def _taken_away(ends: Sequence[_End]) -> Failure | None:
    """Whatever the order of ending: peers often die of a lost host before the launcher knows of it."""
    for end in ends:
        if end.result.ending == "lost":
            return end.failure("preempted", f"lost {end.where}: {end.result.detail or 'its link dropped'}")
        if end.result.ending == "busy":
            return end.failure("cluster", f"{end.where} is busy: {end.result.detail}")
        if end.crashed and (_signal(end.result) == signal.SIGTERM or end.caught_sigterm):
            return end.failure("preempted", f"{end.where} was told to stop by a SIGTERM that mxtune did not send")
    return None


def _piece_too_large(ends: Sequence[_End]) -> Failure | None:
    for end in ends:
        if end.too_large:
            return end.failure(
                "hung",
                f"{end.where} tried to send a piece of {format_size(PIECE_LIMIT)} or more, which libtpu "
                f"retries for ever; keep {SHARD_SIZE.name} and {CHUNK_SIZE.name} below that, and above 0",
            )
    return None


def _ran_without_its_tpu(ends: Sequence[_End], mid_run: bool) -> Failure | None:
    """jax can carry on with the CPU. A helper of a healthy job may find the TPU busy too, but then steps follow."""
    for end in ends:
        busy = [trouble.line for trouble in end.log.troubles if trouble.kind == "busy"]
        if not busy or any(start.shows_megascale for start in end.log.starts):
            continue
        if not mid_run or _ON_THE_CPU in read_output(end.result.output).lower():
            return _busy(end, busy[0])
    return None


def _busy(end: _End, line: str) -> Failure:
    message = f"{end.where} is busy, and mxtune ends only its own processes: {line[:_LONGEST_QUOTE]}"
    return end.failure("cluster", message)


def _fault_of_the_cluster(incidents: Sequence[Incident], mid_run: bool) -> Incident | None:
    """Whatever the job printed after it. A slice also fails when one of its hosts dies, so that death comes first."""
    own_deaths = [each.trouble for each in incidents if each.cause is causes.OWN_FATAL]
    for incident in incidents:
        if incident.cause is causes.BUSY_TPU or incident.cause is causes.START_UP:
            is_lost = not mid_run
        else:
            is_lost = incident.rule == "slice-failure" or incident.cause.fault == "hardware"
        after_a_death = any("" < death.time < incident.trouble.time for death in own_deaths)
        if is_lost and not (after_a_death and incident.cause.flags_may_matter):
            return incident
    return None


def _lost_to_the_cluster(ends: Sequence[_End], incidents: Sequence[Incident], mid_run: bool) -> Failure | None:
    if any(end.error for end in ends if not end.echoes) and not any(each.rule != "fatal" for each in incidents):
        return None  # the worker says for itself what it died of
    incident = _fault_of_the_cluster(incidents, mid_run)
    out_of_memory = any(_signal(end.result) == signal.SIGKILL for end in ends)
    if incident and not (out_of_memory and incident.cause.flags_may_matter):
        return _placed(_told_by(incident, lost=True), incident, ends)
    for end in [] if mid_run else ends:
        obstacle = next((each for each in end.log.troubles if each.kind in ("busy", "start-up")), None)
        if obstacle and end.crashed and obstacle.kind == "busy":
            return _busy(end, obstacle.line)
        if obstacle and end.crashed and not end.death:
            message = f"{end.where} timed out while the hosts were joining: {obstacle.line[:_LONGEST_QUOTE]}"
            return end.failure("cluster", message, unexplained=True)
    return None


def _told_by(incident: Incident, lost: bool) -> Failure:
    hosts = [culprit.host for culprit in incident.culprits]
    suspects = f"; {name_some(hosts)} {incident.grounds}" if incident.grounds else ""
    return Failure(
        kind="cluster" if lost else "hung" if incident.rule == "hang" else "crashed",
        message=incident.summary + suspects,
        host=hosts[0] if hosts else incident.reporter,
        unexplained=incident.cause.flags_may_matter,
    )


def _placed(failure: Failure, incident: Incident, ends: Sequence[_End]) -> Failure:
    """With its host as the sweep knows it, and that host's last lines."""
    culprits = incident.culprits or (Culprit(host=incident.reporter),)
    end = next((end for culprit in culprits for end in ends if end.is_named_by(culprit)), None)
    if not end:
        return replace(failure, log_tail=next(end.tail for end in ends if end.name == incident.reporter))
    message = failure.message if end.name in failure.message else f"{failure.message}, which is {end.where}"
    return replace(failure, message=message, host=end.name, log_tail=end.tail)


def _first_crash(ends: Sequence[_End], incidents: Sequence[Incident]) -> Failure | None:
    """The first host that failed for a reason of its own, whether or not it had gone. Else what the others say."""
    failed = [end for end in ends if end.crashed or end.death]
    own = [end for end in failed if not end.echoes]
    hang = next((incident for incident in incidents if incident.rule == "hang"), None)
    if hang and not any(_precedes(end, hang) for end in own):
        return _placed(_told_by(hang, lost=False), hang, ends)
    if not failed:
        return None
    first = _earliest(own) if own else failed[0]
    if first.error:
        kind = _WORKER_KINDS.get(first.error[1], "crashed")
        unexplained = kind == "crashed" and not _DOES_NOT_FIT.search(first.cause)
        return first.failure(kind, f"{first.where}: {first.cause}", unexplained)
    busy = _busy_line(first)
    if busy:
        return _busy(first, busy)
    message = f"{first.where} {_manner(first)}" + (f": {first.cause}" if first.cause else "")
    silent = [end for end in _behind(ends) if end not in failed]
    if silent and not own:
        return silent[0].failure("hung", f"{_places(silent)} stopped answering, and then {message}", unexplained=True)
    if not own:
        message = f"a host failed without saying why, and then {message}"
    return first.failure("crashed", message, unexplained=not _DOES_NOT_FIT.search(first.cause))


def _precedes(end: _End, hang: Incident) -> bool:
    """Whether a host's own failure brought the hang about. A digest outranks deaths that are not known to be earlier."""
    if hang.trouble.kind != "digest":
        return True
    is_named = any(map(end.is_named_by, hang.culprits))
    return bool(end.death) and (is_named or "" < (end.death.time if end.death else "") < hang.trouble.time)


def _earliest(ends: Sequence[_End]) -> _End:
    """By the hosts' own clocks, where the first to end logged a fatal line: a dump of threads can take long."""
    logged = [(end.death.time, end) for end in ends if end.death and end.death.kind == "fatal" and end.death.time]
    says_nothing = ends[0].death.kind == "signal" if ends[0].death else _signal(ends[0].result) == signal.SIGABRT
    if logged and (logged[0][1] is ends[0] or says_nothing):
        return min(logged, key=lambda pair: pair[0])[1]
    return ends[0]


def _busy_line(end: _End) -> str | None:
    """Only the cause of death counts: a job may well warn of a taken port, carry on, and die of something else."""
    errors = [line for line in end.tail if (logged := RUNTIME_LOG_LINE.match(line)) and logged[1] in "EF"]
    lines = [end.cause] if _EXCEPTION.match(end.cause) else [end.cause, *errors]
    return next((line.strip()[:_LONGEST_QUOTE] for line in lines if _BUSY.search(line)), None)


def _signal(result: HostResult) -> int:
    """The signal that ended a process, or its shell's child; 0 if none did."""
    code = result.exit_code or 0
    return -code if code < 0 else code - 128 if 128 < code < 160 else 0


def _manner(end: _End) -> str:
    if not end.crashed:
        return "died, though its exit status hides that" if end.result.ok else "failed"
    number = _signal(end.result)
    if not number:
        return f"exited with status {end.result.exit_code}"
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    return f"was ended by {name}" + (", as happens when memory runs out" if number == signal.SIGKILL else "")


def _behind(ends: Sequence[_End]) -> list[_End]:
    """The hosts that the others were waiting for, if some had come less far than others."""
    least = min(end.stage for end in ends)
    behind = [end for end in ends if end.stage == least]
    return behind if len(behind) < len(ends) else []


def _places(ends: Sequence[_End]) -> str:
    slices = sorted({end.result.host.slice_id for end in ends})
    hosts = name_some(sorted(end.name for end in ends))
    return f"slice{'s' if len(slices) > 1 else ''} {name_some(map(str, slices))} ({hosts})"


def _not_joined(ends: Sequence[_End]) -> Failure:
    """One missing host keeps all from joining. Once all have met, it is the runtime, with its flags, that is stuck."""
    waiting = [end for end in ends if not end.result.joined] or list(ends)
    if all(end.stage >= status.MET for end in waiting):
        message = f"all hosts met, but the runtime on {_places(waiting)} did not start within [timeouts] start"
        return waiting[0].failure("hung", message, unexplained=True)
    without_libtpu = [end for end in waiting if not end.log.starts]
    missing = _behind(waiting) or without_libtpu or waiting
    fix = "check that they can reach the first host, or raise it"
    message = f"{_places(missing)} did not join within [timeouts] start; {fix}"
    return missing[0].failure("cluster", message, unexplained=True)


def _hang(ends: Sequence[_End]) -> Failure:
    stuck = [end for end in ends if not end.result.ok] or list(ends)
    complaining = [end for end in stuck if end.complaint]
    hung = _behind(stuck) or complaining or stuck
    doing = max(stuck, key=lambda end: end.stage).doing
    message = f"{_places(hung)} hung" + (f" at {doing}" if doing else "") + " and was stopped at [timeouts] run"
    if hung[0].complaint:
        message += f": {hung[0].complaint[0][:_LONGEST_QUOTE]}"
    return hung[0].failure("hung", message, unexplained=True)

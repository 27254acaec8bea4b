"""Why a job failed, told the same way for every launcher and engine."""

import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from mxtune.diagnose.triage import Incident, triage
from mxtune.engines.host_end import LONGEST_QUOTE, HostEnd, rejection_by
from mxtune.engines.lost import (
    busy_host,
    fault_of_the_cluster,
    lost_to_the_cluster,
    placed,
    ran_without_its_tpu,
    taken_away,
    told_by,
)
from mxtune.flags.table import CHUNK_SIZE, PIECE_LIMIT, SHARD_SIZE
from mxtune.jobs import HostResult, JobResult
from mxtune.naming import name_some
from mxtune.profiles.logs import HostLog
from mxtune.results import Failure, FailureKind
from mxtune.units import format_size
from mxtune.worker import status

_WORKER_KINDS: dict[str, FailureKind] = {
    "wrong-result": "wrong-result",
    "not-multislice": "not-multislice",
    "cluster": "cluster",
}
_DOES_NOT_FIT = re.compile(r"RESOURCE_EXHAUSTED.*(?:hbm|vmem)", re.IGNORECASE)  # the compiler's, so it would recur


def classify(result: JobResult, libtpu: str | None = None, mid_run: bool = False) -> Failure | None:
    """None if the job ended well. `libtpu` is the hosts' version, and `mid_run` says that it had printed a step."""
    if result.ok:
        return None
    ends = [HostEnd(host) for host in result.hosts]
    incidents = triage([end.log for end in ends])
    failure = (
        _refused(ends, libtpu)
        or taken_away(ends)
        or _piece_too_large(ends)
        or lost_to_the_cluster(ends, incidents, mid_run)
        or _first_crash(ends, incidents)
        or (_not_joined(ends) if result.timed_out == "start" else _hang(ends))
    )
    return replace(failure, mid_run=mid_run)


def hidden_failure(hosts: Sequence[HostResult], libtpu: str | None, mid_run: bool) -> Failure | None:
    """A failure that no exit status shows, as when a job's output is piped into another program."""
    ends = [HostEnd(host) for host in hosts]
    rejecting = [end for end in ends if end.rejections or end.xla_flags]
    if rejecting and not mid_run:
        return rejecting[0].rejected(libtpu)
    incidents = triage([end.log for end in ends])
    failure = (
        taken_away(ends)
        or ran_without_its_tpu(ends)
        or lost_to_the_cluster(ends, incidents, mid_run)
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
    lost = fault_of_the_cluster(incidents, mid_run)
    failure = told_by(lost or incidents[0], lost=bool(lost))
    return replace(failure, mid_run=mid_run)


def _refused(ends: Sequence[HostEnd], libtpu: str | None) -> Failure | None:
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


def _piece_too_large(ends: Sequence[HostEnd]) -> Failure | None:
    for end in ends:
        if end.too_large:
            return end.failure(
                "hung",
                f"{end.where} tried to send a piece of {format_size(PIECE_LIMIT)} or more, which libtpu "
                f"retries for ever; keep {SHARD_SIZE.name} and {CHUNK_SIZE.name} below that, and above 0",
            )
    return None


def _first_crash(ends: Sequence[HostEnd], incidents: Sequence[Incident]) -> Failure | None:
    """The first host that failed for a reason of its own, whether or not it had gone. Else what the others say."""
    failed = [end for end in ends if end.crashed or end.death]
    own = [end for end in failed if not end.echoes]
    hang = next((incident for incident in incidents if incident.rule == "hang"), None)
    if hang and not any(_precedes(end, hang) for end in own):
        return placed(told_by(hang, lost=False), hang, ends)
    if not failed:
        return None
    first = _earliest(own) if own else failed[0]
    if first.error:
        kind = _WORKER_KINDS.get(first.error[1], "crashed")
        unexplained = kind == "crashed" and not _DOES_NOT_FIT.search(first.cause)
        return first.failure(kind, f"{first.where}: {first.cause}", unexplained)
    busy = first.busy_line()
    if busy:
        return busy_host(first, busy)
    message = f"{first.where} {first.manner()}" + (f": {first.cause}" if first.cause else "")
    silent = [end for end in _behind(ends) if end not in failed]
    if silent and not own:
        return silent[0].failure("hung", f"{_places(silent)} stopped answering, and then {message}", unexplained=True)
    if not own and len(ends) > 1:
        message += " (this looks like an echo, but no other host said why)"
    return first.failure("crashed", message, unexplained=not _DOES_NOT_FIT.search(first.cause))


def _precedes(end: HostEnd, hang: Incident) -> bool:
    """Whether a host's own failure brought the hang about. A digest outranks deaths not known to be earlier."""
    if hang.trouble.kind != "digest":
        return True
    if not end.death:
        return False
    return any(map(end.is_named_by, hang.culprits)) or "" < end.death.time < hang.trouble.time


def _earliest(ends: Sequence[HostEnd]) -> HostEnd:
    """By the hosts' own clocks, where the first to end logged a fatal line: a dump of threads can take long."""
    logged = [(end.death.time, end) for end in ends if end.death and end.death.kind == "fatal" and end.death.time]
    first = ends[0]
    says_nothing = first.death.kind == "signal" if first.death else first.signal == signal.SIGABRT
    if logged and (logged[0][1] is first or says_nothing):
        return min(logged, key=lambda pair: pair[0])[1]
    return first


def _behind(ends: Sequence[HostEnd]) -> list[HostEnd]:
    """The hosts that the others were waiting for, if some had come less far than others."""
    least = min(end.stage for end in ends)
    behind = [end for end in ends if end.stage == least]
    return behind if len(behind) < len(ends) else []


def _places(ends: Sequence[HostEnd]) -> str:
    slices = sorted({end.result.host.slice_id for end in ends})
    hosts = name_some(sorted(end.name for end in ends))
    return f"slice{'s' if len(slices) > 1 else ''} {name_some(map(str, slices))} ({hosts})"


def _not_joined(ends: Sequence[HostEnd]) -> Failure:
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


def _hang(ends: Sequence[HostEnd]) -> Failure:
    stuck = [end for end in ends if not end.result.ok] or list(ends)
    complaining = [end for end in stuck if end.complaint]
    hung = _behind(stuck) or complaining or stuck
    doing = max(stuck, key=lambda end: end.stage).doing
    message = f"{_places(hung)} hung" + (f" at {doing}" if doing else "") + " and was stopped at [timeouts] run"
    if hung[0].complaint:
        message += f": {hung[0].complaint[0][:LONGEST_QUOTE]}"
    return hung[0].failure("hung", message, unexplained=True)

"""The evidence that a launch was lost to the cluster, and so says nothing about its flags."""

import signal
from collections.abc import Sequence
from dataclasses import replace

from mxtune.diagnose import causes
from mxtune.diagnose.triage import Incident
from mxtune.engines.host_end import LONGEST_QUOTE, HostEnd
from mxtune.engines.output import read_output
from mxtune.naming import name_some
from mxtune.profiles.logs import Culprit
from mxtune.results import Failure

_ON_THE_CPU = "falling back to cpu"


def taken_away(ends: Sequence[HostEnd]) -> Failure | None:
    """Whatever the order of ending: peers often die of a lost host before the launcher knows of it."""
    for end in ends:
        if end.result.ending == "lost":
            return end.failure("preempted", f"lost {end.where}: {end.result.detail or 'its link dropped'}")
        if end.result.ending == "busy":
            return end.failure("cluster", f"{end.where} is busy: {end.result.detail}")
        if end.result.ending == "exited" and (end.signal == signal.SIGTERM or end.caught_sigterm):
            return end.failure("preempted", f"{end.where} was told to stop by a SIGTERM that mxtune did not send")
    return None


def lost_to_the_cluster(ends: Sequence[HostEnd], incidents: Sequence[Incident], mid_run: bool) -> Failure | None:
    """A slice or a chip failed, or before any step a TPU was busy or the hosts timed out joining."""
    if any(end.error and not end.echoes for end in ends) and all(each.rule == "fatal" for each in incidents):
        return None  # the worker says for itself what it died of
    incident = fault_of_the_cluster(incidents, mid_run)
    out_of_memory = any(end.signal == signal.SIGKILL for end in ends)
    if incident and not (out_of_memory and incident.cause.flags_may_matter):
        return placed(told_by(incident, lost=True), incident, ends)
    return None if mid_run else _spoilt_start(ends)


def fault_of_the_cluster(incidents: Sequence[Incident], mid_run: bool) -> Incident | None:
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


def _spoilt_start(ends: Sequence[HostEnd]) -> Failure | None:
    for end in ends:
        obstacle = next((each for each in end.log.troubles if each.kind in ("busy", "start-up")), None)
        if obstacle and (end.result.ending == "exited" or end.death):
            if obstacle.kind == "busy":
                return busy_host(end, obstacle.line)
            message = f"{end.where} timed out while the hosts were joining: {obstacle.line[:LONGEST_QUOTE]}"
            return end.failure("cluster", message, unexplained=True)
    return None


def ran_without_its_tpu(ends: Sequence[HostEnd]) -> Failure | None:
    """jax can carry on with the CPU. A helper of a healthy job may find the TPU busy too with no harm done."""
    for end in ends:
        busy = [trouble.line for trouble in end.log.troubles if trouble.kind == "busy"]
        if not busy or any(start.shows_megascale for start in end.log.starts):
            continue
        if _ON_THE_CPU in read_output(end.result.output).lower():
            return busy_host(end, busy[0])
    return None


def busy_host(end: HostEnd, line: str) -> Failure:
    message = f"{end.where} is busy, and mxtune ends only its own processes: {line[:LONGEST_QUOTE]}"
    return end.failure("cluster", message)


def told_by(incident: Incident, lost: bool) -> Failure:
    hosts = [culprit.host for culprit in incident.culprits]
    suspects = f"; {name_some(hosts)} {incident.grounds}" if incident.grounds else ""
    return Failure(
        kind="cluster" if lost else "hung" if incident.rule == "hang" else "crashed",
        message=incident.summary + suspects,
        host=hosts[0] if hosts else incident.reporter,
        unexplained=incident.cause.flags_may_matter,
    )


def placed(failure: Failure, incident: Incident, ends: Sequence[HostEnd]) -> Failure:
    """With its host as the sweep knows it, and that host's last lines."""
    culprits = incident.culprits or (Culprit(host=incident.reporter),)
    end = next((end for culprit in culprits for end in ends if end.is_named_by(culprit)), None)
    if not end:
        return replace(failure, log_tail=next(end.tail for end in ends if end.name == incident.reporter))
    message = failure.message if end.name in failure.message else f"{failure.message}, which is {end.where}"
    return replace(failure, message=message, host=end.name, log_tail=end.tail)

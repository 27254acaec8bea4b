"""From the troubles in all hosts' logs to what happened: the culprits, apart from those that waited or echoed."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from mxtune.diagnose import causes
from mxtune.diagnose.causes import KnownCause
from mxtune.findings import Finding
from mxtune.masking import mask_text
from mxtune.naming import counted, name_some
from mxtune.profiles.logs import Culprit, HostLog, Trouble

_LONGEST_QUOTE = 300
_MOST_FINDINGS = 50
_OFTEN = 3  # a host that more digests than this name has bad hardware
_WHOSE = {
    "hardware": "The fault is likely the hardware's.",
    "network": "The fault is likely the network's.",
    "cluster": "The fault is likely the cluster's.",
    "program": "The fault is likely the program's.",
    "input": "The fault is likely the input pipeline's.",
    "unknown": "The logs do not show whose fault it is.",
}
_ABORT = re.compile(r"SIGABRT|Aborted|EXIT_CODE=")
_OF_A_HANG = re.compile(r"MXLA error|Timebomb|\bhang\b")


class _Report(NamedTuple):
    host: str
    trouble: Trouble


@dataclass(frozen=True, kw_only=True)
class Incident:
    """One thing that went wrong. `trouble` is its first line, which `reporter` logged.

    `grounds` says why the culprits are suspected, where no line names them.
    """

    rule: Literal["hang", "slice-failure", "fatal"]
    cause: KnownCause
    trouble: Trouble
    reporter: str
    culprits: tuple[Culprit, ...] = ()
    grounds: str = ""
    count: int = 1

    @property
    def quote(self) -> str:
        return mask_text(self.trouble.line)[:_LONGEST_QUOTE]

    @property
    def summary(self) -> str:
        """A clause with no full stop."""
        hosts = name_some(culprit.host for culprit in self.culprits)
        if self.trouble.unnamed:
            hosts += f" and {counted(self.trouble.unnamed, 'more device')}"
        named = f" on {hosts}" if hosts and not self.grounds else ""
        if self.trouble.kind == "digest":
            return f"MegaScale put a hang down to {self.cause.meaning}{named}"
        if self.rule == "slice-failure":
            return f"a slice failed ({self.trouble.cause}): {self.cause.meaning}{named}"
        if self.rule == "hang":
            return f'the job hung, {self.cause.meaning}: "{self.quote}"'
        return f'{self.reporter} died {self.cause.meaning}: "{self.quote}"'


def triage(logs: Sequence[HostLog]) -> list[Incident]:
    """What happened, earliest first; and last, what the logs show only by its effects."""
    reports = [_Report(log.name, trouble) for log in logs for trouble in log.troubles]
    reports.sort(key=lambda report: report.trouble.time or "~")
    digests = list(_digests(reports))
    told = [*digests, *_slice_failures(reports)]
    told += _deaths(reports, others=told)
    told.sort(key=lambda incident: incident.trouble.time or "~")
    effects = [] if digests else list(_hang_with_no_digest(reports))
    if not told:
        effects += _echoed_death(reports)
    return [each if each.culprits else _with_suspects(each, logs, reports, told) for each in (*told, *effects)]


def _of_kind(reports: Sequence[_Report], *kinds: str) -> list[_Report]:
    return [report for report in reports if report.trouble.kind in kinds]


def _hosts_of(reports: Sequence[_Report]) -> tuple[Culprit, ...]:
    return tuple(dict.fromkeys(Culprit(host=report.host) for report in reports))


def _digests(reports: Sequence[_Report]) -> Iterator[Incident]:
    """A digest that several hosts print, or that a line quotes again with fewer details, is one."""
    groups: dict[tuple[str, tuple[str, ...]], list[_Report]] = defaultdict(list)
    for report in _of_kind(reports, "digest"):
        groups[report.trouble.cause, tuple(culprit.host for culprit in report.trouble.culprits)].append(report)
    detailed = {cause for cause, hosts in groups if hosts}
    for (cause, hosts), group in groups.items():
        if hosts or cause not in detailed:
            host, first = group[0]
            count = sum(report.host == host for report in group)
            meaning = causes.DIGESTS[cause]
            yield Incident(
                rule="hang", cause=meaning, trouble=first, reporter=host, culprits=first.culprits, count=count
            )


def _slice_failures(reports: Sequence[_Report]) -> Iterator[Incident]:
    """The session's master logs these of the worker that it names. Where it names none, its own log is the lead.

    Several hosts that log the same show no culprit, unless they are those whose session could not start.
    """
    groups: dict[str, list[_Report]] = defaultdict(list)
    for report in _of_kind(reports, "slice"):
        groups[report.trouble.cause].append(report)
    for kind, group in groups.items():
        named = tuple(dict.fromkeys(culprit for report in group for culprit in report.trouble.culprits))
        reporters = _hosts_of(group)
        if not named and (len(reporters) == 1 or kind == "START_SESSION"):
            named = reporters
        yield Incident(
            rule="slice-failure",
            cause=causes.SLICE_FAILURES.get(kind, causes.OTHER_SLICE_FAILURE),
            trouble=group[0].trouble,
            reporter=group[0].host,
            culprits=named,
        )


def _deaths(reports: Sequence[_Report], others: Sequence[Incident]) -> list[Incident]:
    """Hosts that died of something of their own, or before they could start. Those that say the same are one."""
    never_started = {report.host: report for report in _of_kind(reports, "start-up") + _of_kind(reports, "busy")}
    own = [report.trouble for report in _of_kind(reports, "fatal") if report.host not in never_started]
    stated = [incident.trouble for incident in others] + own
    says_more = [report for report in reports if report.trouble.fatal and not _ABORT.search(report.trouble.line)]
    if others or says_more:  # all hosts abort once one has failed
        reports = [each for each in reports if each.trouble.kind != "signal" or not _ABORT.search(each.trouble.line)]
    groups: dict[tuple[KnownCause, str], list[_Report]] = defaultdict(list)
    for report in reports:
        trouble, obstacle = report.trouble, never_started.get(report.host)
        if not trouble.fatal:
            continue
        if obstacle and obstacle.trouble.kind == "busy":
            groups[causes.BUSY_TPU, ""].append(obstacle)
        elif obstacle and trouble.kind in ("start-up", "echo", "exception", "signal"):
            groups[causes.START_UP, ""].append(report if trouble.kind in ("start-up", "echo") else obstacle)
        elif trouble.kind == "fatal" or (trouble.kind in ("signal", "exception") and not _follows(trouble, stated)):
            groups[causes.OWN_FATAL, re.sub(r"0x\w+|\d+", "", trouble.line)].append(report)
    return [
        Incident(
            rule="fatal",
            cause=cause,
            trouble=group[0].trouble,
            reporter=group[0].host,
            culprits=() if cause is causes.START_UP else _hosts_of(group),  # those only waited
        )
        for (cause, _), group in groups.items()
    ]


def _follows(death: Trouble, stated: Sequence[Trouble]) -> bool:
    """Whether a bare signal or an exception comes of a failure that was logged before it."""
    return any("" < trouble.time < death.time for trouble in stated)


def _hang_with_no_digest(reports: Sequence[_Report]) -> Iterator[Incident]:
    echoes = [report for report in _of_kind(reports, "echo") if _OF_A_HANG.search(report.trouble.line)]
    signs = _of_kind(reports, "waited", "sflag") or _of_kind(reports, "no-digest") or echoes
    if not signs:
        return
    cause = causes.NO_DIGEST
    if _of_kind(reports, "no-digest"):
        cause = cause._replace(next_step=f"{cause.next_step} But HarvestTelemetry failed, so it may never have come.")
    yield Incident(rule="hang", cause=cause, trouble=signs[0].trouble, reporter=signs[0].host)


def _echoed_death(reports: Sequence[_Report]) -> list[Incident]:
    deaths = [report for report in reports if report.trouble.fatal]
    return [Incident(rule="fatal", cause=causes.ECHOED_FATAL, trouble=each, reporter=host) for host, each in deaths[:1]]


def _with_suspects(
    incident: Incident, logs: Sequence[HostLog], reports: Sequence[_Report], told: Sequence[Incident]
) -> Incident:
    """For an incident that names nobody: a host that failed before it, went silent, or first timed out on a core."""
    earlier = [each for each in told if each.culprits and each.trouble.time <= (incident.trouble.time or "~")]
    if earlier:
        return replace(incident, culprits=earlier[0].culprits, grounds="failed first")
    silent = _first_silent(logs, reports[0].trouble.time)
    if silent:
        when = f", at {silent[0].last_time[5:13]}" if silent[0].last_time else ""
        culprits = tuple(Culprit(host=log.name) for log in silent)
        return replace(incident, culprits=culprits, grounds=f"went silent first{when}, and reported nothing")
    timed_out = _of_kind(reports, "sflag")
    if timed_out:
        return replace(incident, culprits=_hosts_of(timed_out[:1]), grounds="was the first to time out on an sflag")
    return incident


def _first_silent(logs: Sequence[HostLog], first_trouble: str) -> list[HostLog]:
    """Of the hosts that logged nothing from the first trouble on, those that stopped in the same second as the first.

    If that is most hosts, their silence only shows how little they log.
    """
    hosts = [log for log in logs if log.starts or log.troubles or log.last_time]
    quiet = [log for log in hosts if not log.troubles and log.last_time <= (first_trouble or "~")]
    quiet.sort(key=lambda log: log.last_time)
    first = [log for log in quiet if _seconds(log.last_time) - _seconds(quiet[0].last_time) < 1]
    return first if 2 * len(first) <= len(hosts) else []


def _seconds(time: str) -> float:
    """Enough to tell how far apart two times of one month are."""
    if not time:
        return 0.0
    hours, minutes, seconds = time[5:].split(":")
    return ((int(time[:4]) * 24 + int(hours)) * 60 + int(minutes)) * 60 + float(seconds)


def trouble_findings(logs: Sequence[HostLog]) -> list[Finding]:
    incidents = triage(logs)
    blamed = {culprit.host for incident in incidents for culprit in incident.culprits}
    bystanders = [log for log in logs if log.name not in blamed]
    waited = [log.name for log in bystanders if any(each.kind in ("waited", "sflag") for each in log.troubles)]
    echoed = [log.name for log in bystanders if any(each.kind == "echo" for each in log.troubles)]
    findings = [_finding(incident, incidents, waited, echoed) for incident in incidents[:_MOST_FINDINGS]]
    if len(incidents) > _MOST_FINDINGS:
        message = f"{findings[-1].message} The logs hold {len(incidents) - _MOST_FINDINGS} later failures."
        findings[-1] = replace(findings[-1], message=message)
    return findings


def _finding(incident: Incident, incidents: Sequence[Incident], waited: list[str], echoed: list[str]) -> Finding:
    hosts = [culprit.host for culprit in incident.culprits]
    summary = incident.summary
    sentences = [f"{summary}." if incident.rule == "fatal" else f"{summary[0].upper()}{summary[1:]}."]
    if incident.trouble.kind == "digest" and incident.trouble.errors:
        sentences.append(f'Its error: "{mask_text(incident.trouble.errors[0])[:_LONGEST_QUOTE]}".')
    if incident.grounds:
        sentences.append(f"{name_some(hosts)} {incident.grounds}.")
    elif not hosts:
        sentences.append("No host in these logs stands out as the culprit.")
    elif incident.rule == "fatal" and len(hosts) > 1:
        sentences.append(f"{counted(len(hosts) - 1, 'other host')} said the same.")
    sentences += [_WHOSE[incident.cause.fault], *_across_digests(incident, incidents), incident.cause.next_step]
    if incident is incidents[0] and (waited or echoed):
        sentences.append(f"These only waited or echoed: {name_some(dict.fromkeys(waited + echoed))}.")
    return Finding(
        rule=incident.rule,
        severity="problem",
        where=name_some(hosts) or "unknown",
        message=" ".join(sentences),
        evidence={
            "cause": incident.trouble.cause or None,
            "fault": incident.cause.fault,
            "hosts": hosts,
            "workers": [culprit.worker for culprit in incident.culprits if culprit.worker],
            "line": mask_text(incident.trouble.line),
            "logged_by": incident.reporter,
            "time": incident.trouble.time or None,
            "count": incident.count,
            "waited": waited,
            "echoed": echoed,
        },
    )


def _across_digests(incident: Incident, incidents: Sequence[Incident]) -> Iterator[str]:
    """What several hangs with one cause show together."""
    alike = [each for each in incidents if each.trouble.kind == "digest" and each.cause is incident.cause]
    total = sum(each.count for each in alike)
    named = Counter(culprit.host for each in alike for culprit in each.culprits * each.count)
    if incident not in alike or total < 2 or not named:
        return
    host, times = named.most_common(1)[0]
    is_hardware = incident.cause.fault == "hardware"
    if times > 1 and any(culprit.host == host for culprit in incident.culprits):
        verdict = ", which is enough to condemn it" if is_hardware and times > _OFTEN else ""
        yield f"{host} is named in {times} of {total} such digests{verdict}."
    elif times == 1 and is_hardware:
        yield f"But each of {total} such digests names another host, which points to software."

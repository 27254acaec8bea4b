"""What a launch's logs, profiles and NIC counters show."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mxtune.diagnose import logs as log_rules
from mxtune.errors import InputError
from mxtune.findings import Finding
from mxtune.flags.flagset import FlagSet
from mxtune.naming import name_some
from mxtune.profiles.logs import HostLog, read_logs
from mxtune.results import Failure, PremapEvidence
from mxtune.runs.record import Run
from mxtune.units import MiB, format_size

NICS_FLAG = "megascale_grpc_interface_prefixes"

_NOTES = ("straggler", "trace-truncated", "trace-unreadable")  # other notes with no flag to try recur in every launch
_IDLE_SHARE = 0.01  # of the host's busiest NIC
_LEAST_TRAFFIC = 8 * MiB  # below this, control traffic could be the busiest


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """`overwritten` is set if a host's echo contradicts the flags, and `echoed` names the hosts with an echo."""

    echoed: tuple[str, ...]
    overwritten: Failure | None
    premap: PremapEvidence
    pieces: Mapping[str, int]
    findings: tuple[Finding, ...]


def gather(run: Run, folder: Path, flags: FlagSet) -> Evidence:
    logs = read_logs([folder / "logs"]) if any(folder.glob("logs/*/*")) else []
    budget = run.manifest.budget or run.sweep.budget()
    findings = list(log_rules.diagnose_logs(logs, budget).findings)
    premap = [log_rules.premap_evidence(logs)]
    pieces: Mapping[str, int] = {}
    if (folder / "plugins").is_dir():
        from mxtune.diagnose import trace as trace_rules  # slow to import, and most jobs write no profile
        from mxtune.profiles.collectives import observed_pieces
        from mxtune.profiles.read import read_profiles

        try:
            profiles = read_profiles([folder / "plugins"])
        except InputError as error:
            findings.append(Finding.note("trace-unreadable", folder.name, str(error)))
        else:
            libtpu = run.manifest.versions.get("libtpu")
            findings += trace_rules.diagnose_profiles(profiles, flags=flags, budget=budget, libtpu=libtpu).findings
            premap.append(trace_rules.premap_evidence(profiles, flags))
            pieces = observed_pieces(profiles, run.sweep.cases, run.sweep.cluster.slices)
    findings = [each for each in findings if each.severity == "problem" or each.flags or each.rule in _NOTES]
    if run.sweep.engine.own_job and log_rules.lacks_megascale(logs):  # the worker checks this for itself
        findings.append(_never_started(logs, run.sweep.cluster.slices))
    return Evidence(
        echoed=tuple(log.name for log in logs if log.flags is not None),
        overwritten=find_overwrite(logs, flags),
        premap=_worst(premap),
        pieces=pieces,
        findings=tuple(findings),
    )


def _never_started(logs: Sequence[HostLog], slices: int) -> Finding:
    return Finding.note(
        "not-multislice",
        name_some(log.name for log in logs if log.starts),
        f"MegaScale never started, though libtpu did, so the job did not run as {slices} slices and its DCN"
        " flags did not act; check that it gets MEGASCALE_NUM_SLICES and MEGASCALE_COORDINATOR_ADDRESS",
    )


def _worst(sources: Sequence[PremapEvidence]) -> PremapEvidence:
    def most(sizes: Iterable[int | None]) -> int | None:
        return max((size for size in sizes if size is not None), default=None)

    return PremapEvidence(
        exhausted=any(source.exhausted for source in sources),
        pool=next((source.pool for source in sources if source.pool is not None), None),
        peak=most(source.peak for source in sources),
        need=most(source.need for source in sources),
    )


def find_overwrite(logs: Iterable[HostLog], flags: FlagSet) -> Failure | None:
    """The first flag whose last value in a host's echo is not the one sent. No echo proves nothing either way."""
    for log in logs:
        if log.flags is None:
            continue
        for name, value in flags.items():
            if log.flags.get(name) != value:
                got = f"got --{name}={log.flags.text(name)}" if name in log.flags else "never got it"
                return Failure(
                    kind="overwritten",
                    host=log.name,
                    message=f"the job overwrites LIBTPU_INIT_ARGS: --{name}={flags.text(name)} was sent, but libtpu on"
                    f' {log.name} {got}; have the job put "$LIBTPU_INIT_ARGS" after its own flags, or for AXLearn set'
                    ' framework = "axlearn" under [command], which sends them in XLA_OPTIONS_OVERRIDE',
                )
    return None


def named_nics(flags: FlagSet) -> list[str]:
    """The prefixes of the NICs that MegaScale is told to use."""
    return [prefix for prefix in flags.text(NICS_FLAG).split(",") if prefix] if NICS_FLAG in flags else []


def idle_nics(flags: FlagSet, sent_bytes: Mapping[str, Mapping[str, int]]) -> list[Finding]:
    """Named data NICs that carried next to nothing, by NIC."""
    prefixes = tuple(named_nics(flags))
    idle: dict[str, list[str]] = {}
    for host, nics in sent_bytes.items():
        outward = {nic: sent for nic, sent in nics.items() if nic != "lo"}
        busiest = max(outward.values(), default=0)
        for nic, sent in outward.items():
            if nic.startswith(prefixes) and busiest >= _LEAST_TRAFFIC and sent < _IDLE_SHARE * busiest:
                idle.setdefault(nic, []).append(host)
    findings = []
    for nic, hosts in idle.items():
        first = sent_bytes[hosts[0]]
        findings.append(
            Finding(
                rule="idle-nic",
                severity="problem",
                where=name_some(hosts),
                message=f"data NIC {nic} sent {format_size(first[nic])} of {format_size(sum(first.values()))};"
                " no flag brings its bandwidth back, so check that it is up and has a route to the other slices",
                evidence={"nic": nic, "hosts": hosts, "sent_bytes": dict(first)},
            )
        )
    return findings

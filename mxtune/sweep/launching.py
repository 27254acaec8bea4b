"""Launching on held hosts, and what is done about each kind of failure, whichever the launcher."""

import dataclasses
import secrets
import time
from collections import Counter

from mxtune.engines.base import Engine, Request
from mxtune.errors import SweepError
from mxtune.flags.flagset import FlagSet
from mxtune.jobs import Cluster, Job, JobResult
from mxtune.launchers.base import Launcher
from mxtune.results import Failure, Measurement
from mxtune.runs.record import Launch, Role
from mxtune.runs.store import Store, now
from mxtune.sweep import evidence, preflight
from mxtune.sweep.progress import Progress

REPEATS = 3  # of one launch that keeps being lost to the cluster
_BUSY_PAUSE = 4.0  # seconds, times the attempt: a TPU's device files can stay busy for a while after a process ends


class HeldHosts:
    """Holds the hosts from the first launch on, and stores each launch as it ends."""

    def __init__(self, store: Store, engine: Engine, launcher: Launcher, progress: Progress) -> None:
        self._store = store
        self._engine = engine
        self._launcher = launcher
        self._progress = progress
        self._cluster: Cluster | None = None
        self._host_set = 0
        self._sent: dict[str, dict[str, int]] = {}

    def hold(self) -> Cluster:
        """Get the hosts, and check them if they are not the ones just used."""
        sweep = self._store.run.sweep
        local = sweep.launcher.local or not sweep.engine.needs_hosts
        before, cluster = self._cluster, Cluster(hosts=self._launcher.hold(), run=self._run, local=local)
        if before is None or before.hosts != cluster.hosts:
            preflight.check_hosts(self._store, self._engine, cluster)
            self._host_set = self._number_hosts(cluster)
        self._cluster = cluster
        return cluster

    def launch(self, role: Role, changes: FlagSet, engine: Engine | None = None) -> Launch:
        """A launch that counts: a measurement, or a failure that is the flags' fault. Else the sweep stops.

        An arm that has variables or an interpreter of its own brings its own `engine`.
        """
        cluster = self._cluster or self.hold()
        attempt = 0
        while not (launch := self._attempt(cluster, role, changes, engine or self._engine)).counted:
            assert launch.failure
            attempt += 1
            if not launch.failure.blameless or attempt > REPEATS:
                raise self._stop(launch, launch.failure)
            if launch.failure.kind == "cluster":
                time.sleep(_BUSY_PAUSE * attempt)
            cluster = self.hold()
        return launch

    def _number_hosts(self, cluster: Cluster) -> int:
        sets = self._store.run.manifest.host_sets
        names = tuple(f"{host.name} {host.identity}".strip() for host in cluster.hosts)
        if not self._store.run.sweep.engine.needs_hosts:
            names = ()
        if names not in sets:
            if any(launch.counted for launch in self._store.run.launches):
                self._progress.say("The hosts have changed: timings are compared only within one set of hosts.")
            self._store.update(host_sets=(*sets, names))
        return self._store.run.manifest.host_sets.index(names)

    def _run(self, job: Job) -> JobResult:
        result = self._launcher.run(job)
        for host in result.hosts:
            sent = Counter(self._sent.get(host.host.name)) + Counter(host.sent_bytes)
            self._sent[host.host.name] = {nic: sent[nic] for nic in host.sent_bytes}
        return result

    def _attempt(self, cluster: Cluster, role: Role, changes: FlagSet, engine: Engine) -> Launch:
        run = self._store.run
        number, folder = self._store.next_launch()
        flags = run.sweep.baseline_flags.merged(changes)
        name = f"mxtune-{run.manifest.id}-{number}-{secrets.token_hex(2)}"
        self._sent = {}
        started, began = now(), time.monotonic()
        outcome = engine.measure(cluster, Request(number=number, name=name, flags=flags, folder=folder))
        wall_seconds = time.monotonic() - began
        seen = evidence.gather(run, folder, flags)
        if isinstance(outcome, Measurement) and seen.overwritten:  # a failed launch's echo may be cut short
            outcome = seen.overwritten
        launch = Launch(
            number=number,
            role=role,
            changes=changes,
            flags=flags,
            started=started,
            wall_seconds=wall_seconds,
            hosts=self._host_set,
            echoed=seen.echoed,
            sent_bytes=self._sent,
            premap=seen.premap,
            pieces=seen.pieces,
            findings=(*seen.findings, *(() if cluster.local else evidence.idle_nics(flags, self._sent))),
        )
        if isinstance(outcome, Failure):
            is_baseline = not changes and role != "candidate"
            counted = not is_baseline and not (outcome.blameless or outcome.fatal)
            launch = dataclasses.replace(launch, failure=outcome, counted=counted)
        else:
            launch = dataclasses.replace(launch, measurement=outcome)
        self._store.add(launch)
        self._progress.launched(self._store.run, launch)
        return launch

    def _stop(self, launch: Launch, failure: Failure) -> SweepError:
        logs = f"logs are in {self._store.run.launch_folder(launch.number) / 'logs'}"
        if failure.blameless:
            return SweepError(
                f"the cluster lost {REPEATS + 1} launches in a row: {failure.message} ({logs});"
                " the same command resumes"
            )
        if failure.fatal:
            return SweepError(f"{failure.message} ({logs})")
        return SweepError(f"the baseline failed, so the sweep stops: {failure.message} ({logs}); mend it and run again")

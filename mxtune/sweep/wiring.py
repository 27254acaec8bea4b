"""The engine and the launcher that a sweep file names. Each is imported only when it is chosen."""

from collections.abc import Callable
from pathlib import Path

from mxtune.engines.base import Engine, Setup
from mxtune.errors import InputError
from mxtune.launchers.base import Launcher, Reservation
from mxtune.sweep.file import SweepFile


def make_engine(sweep: SweepFile) -> Engine:
    tables, cluster = sweep.tables, sweep.cluster
    setup = Setup(
        cases=sweep.cases,
        slices=cluster.slices,
        hosts_per_slice=cluster.hosts_per_slice,
        seed=sweep.search.seed,
        start_timeout=tables.timeouts.start,
        run_timeout=tables.timeouts.run,
        folder=sweep.folder,
        env=tables.env,
    )
    if cluster.engine == "jax":
        from mxtune.engines.jax import JaxEngine

        return JaxEngine(setup, cluster.platform, tables.benchmark)
    if cluster.engine == "emulated":
        from mxtune.engines.emulated import EmulatedEngine

        return EmulatedEngine(setup, tables.benchmark, tables.emulated)
    if cluster.engine == "command" and tables.command:
        from mxtune.engines.command import CommandEngine

        return CommandEngine(setup, tables.command)
    from mxtune.engines.simulated.engine import SimulatedEngine

    return SimulatedEngine(setup, tables.simulated)


def make_launcher(sweep: SweepFile, run_id: str, state: Path, say: Callable[[str], None]) -> Launcher:
    """A simulation needs no hosts, so it never holds a cluster's, whichever launcher the file names."""
    tables, cluster, timeouts = sweep.tables, sweep.cluster, sweep.tables.timeouts
    reservation = Reservation(
        name=f"mxtune-{run_id}",
        slices=cluster.slices,
        hosts_per_slice=cluster.hosts_per_slice,
        python=cluster.python,
        queue_timeout=timeouts.queue,
        deadline=(sweep.search.launches + sweep.search.confirm + 1) * (timeouts.start + timeouts.run),
        state=state,
        folder=sweep.folder,
        say=say,
    )
    name = "local" if cluster.engine == "simulated" else cluster.launcher
    if name == "ssh" and tables.ssh:
        from mxtune.launchers.ssh import SshLauncher

        return SshLauncher(reservation, tables.ssh)
    if name == "jobset" and tables.jobset:
        from mxtune.launchers.jobset.launcher import JobSetLauncher

        return JobSetLauncher(reservation, tables.jobset)
    if name == "ray":
        from mxtune.launchers.ray.launcher import RayLauncher

        return RayLauncher(reservation, tables.ray)
    if name == "slurm":
        from mxtune.launchers.slurm import SlurmLauncher

        return SlurmLauncher(reservation, tables.slurm)
    from mxtune.launchers.local import LocalLauncher

    return LocalLauncher(reservation)


def refuse_impossible(sweep: SweepFile) -> None:
    """Raise `InputError` where the engine cannot run under the launcher, or on this machine."""
    engine, launcher = sweep.cluster.engine, sweep.cluster.launcher
    if sweep.measured_on == "tpu" and launcher == "local":
        raise InputError(
            "TPU slices are several machines, and the local launcher has only this one; name a launcher under"
            ' [cluster], or rehearse with platform = "cpu", --engine emulated or --engine simulated'
        )
    ray = sweep.tables.ray
    ray_on_tpus = launcher == "ray" and bool(ray.accelerator or "TPU" in ray.resources)
    if sweep.measured_on == "tpu" and launcher == "ray" and not ray_on_tpus:
        raise InputError(
            'Ray would give these hosts no chips; set accelerator and topology under [ray], or platform = "cpu"'
        )
    if engine == "emulated" and (launcher == "jobset" or ray_on_tpus):
        raise InputError('the emulation must not run on TPU hosts; use launcher = "local", or engine = "jax"')
    if engine == "emulated" and launcher == "local":
        from mxtune.engines.emulated import why_unavailable
        from mxtune.launchers.local import why_no_private_network

        reason = why_unavailable() or why_no_private_network()
        if reason:
            raise InputError(reason if "simulated" in reason else f"{reason}; use --engine simulated instead")

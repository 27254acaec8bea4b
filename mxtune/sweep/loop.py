"""The sweep: search, then confirm, resuming from whatever the run folder holds."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from mxtune.engines.base import Engine
from mxtune.errors import InputError, SweepError
from mxtune.flags.flagset import FlagSet
from mxtune.launchers.base import Launcher
from mxtune.naming import counted
from mxtune.runs.record import MANIFEST, SWEEP, Purpose, Run, read_run
from mxtune.runs.store import Store, open_store
from mxtune.search.space import Space
from mxtune.search.survey import refuse_idle_packs
from mxtune.sweep import preflight, wiring
from mxtune.sweep.arms import candidate_engine, check_candidate
from mxtune.sweep.conclude import conclude, stopped_for
from mxtune.sweep.earlier import read_earlier
from mxtune.sweep.host_setup import describe_setup
from mxtune.sweep.launching import HeldHosts
from mxtune.sweep.overwriting import overwrite_notes
from mxtune.sweep.progress import Progress, describe_candidate
from mxtune.sweep.searching import search_for_candidate
from mxtune.sweepfile.file import SweepFile
from mxtune.verdict.confirm import arms

Say = Callable[[str], None]

_NO_RUN = "00000000"  # stands for the id of a run that has not started


def run_sweep(sweep: SweepFile, name: str, out: Path, say: Say, purpose: Purpose = SWEEP) -> Run:
    """Finish the run in `out`. A comparison has no search, only the confirmation."""
    if purpose.kind == "compare" and sweep.search.confirm < 2:
        raise InputError(f"{name}: search.confirm is {sweep.search.confirm}, too few to compare; set it to 12")
    if not (out / MANIFEST).exists():  # so that a sweep which cannot start leaves no folder
        if purpose.kind == "sweep":
            refuse_idle_packs(sweep.problem())
            read_earlier(sweep)
        _prepare(sweep, _NO_RUN, out, say)
        candidate_engine(sweep, purpose)
    try:
        with open_store(out, sweep, name, purpose) as store:
            if store.run.result:
                say(f"{out} is finished, so nothing is launched.")
            else:
                _drive(store, purpose, say)
            return store.run
    except OSError as error:
        raise SweepError(
            f"cannot write {error.filename or out}: {error.strerror or error}; finished launches are kept, so mend that"
            " and run the same command to resume"
        ) from None


def dry_run(sweep: SweepFile, out: Path) -> str:
    """What the launcher would submit, and what each launch would run."""
    run_id = read_run(out).manifest.id if (out / MANIFEST).exists() else _NO_RUN
    refuse_idle_packs(sweep.problem())
    _, launcher = _prepare(sweep, run_id, out, lambda message: None)
    return launcher.describe() + describe_setup(sweep) + sweep.engine.describe(sweep.setup())


def warn_of_overwriting(sweep: SweepFile, say: Say) -> None:
    for note in overwrite_notes(sweep):
        say(f"{note.where}: {note.message}")


def _prepare(sweep: SweepFile, run_id: str, out: Path, say: Say) -> tuple[Engine, Launcher]:
    """It touches nothing, and raises `InputError` for a sweep that cannot start."""
    wiring.refuse_impossible(sweep)
    parts = wiring.make_engine(sweep), wiring.make_launcher(sweep, run_id, out / "launcher", say)
    Space(sweep.problem()).check()
    return parts


def _drive(store: Store, purpose: Purpose, say: Say) -> None:
    run = store.run
    engine, launcher = _prepare(run.sweep, run.manifest.id, run.path, say)
    own_engine = candidate_engine(run.sweep, purpose)
    preflight.check_file(run)
    warn_of_overwriting(run.sweep, say)
    if done := len(run.searched) + len(run.confirmed):
        say(f"Resuming {run.path} after {counted(done, 'launch')}.")
    try:
        hosts = HeldHosts(store, engine, launcher, Progress(say))
        if run.is_searching:
            hosts.hold()  # the search needs the hosts' libtpu release and memory
            search_for_candidate(store, hosts)
        if own_engine:
            check_candidate(store, own_engine, hosts.hold())
        _confirm(store, hosts, own_engine, say)
        store.finish(conclude(store.run))
    finally:
        launcher.release()


def _confirm(store: Store, hosts: HeldHosts, own_engine: Engine | None, say: Say) -> None:
    design = store.run.design
    if not store.run.has_candidate or design.most < 2:
        return
    count = f"up to {design.most}" if len(design.looks) > 1 else design.most
    say(f"Confirming in {count} fresh launches: {describe_candidate(store.run)}.")
    done = Counter(launch.role for launch in store.run.confirmed)
    for arm in arms(design.most):
        if done[arm]:
            done[arm] -= 1
        elif stopped_for(store.run):
            return
        elif arm == "candidate":
            hosts.launch(arm, store.run.candidate, own_engine)
        else:
            hosts.launch(arm, FlagSet())

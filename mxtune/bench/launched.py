"""A bench on hosts that mxtune gets, through any launcher."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mxtune.bench import folder
from mxtune.bench.causes import HostsShown
from mxtune.bench.conclude import BenchLaunch, conclude
from mxtune.bench.ladder import CPU_SCALE, TPU_SCALE, Ladder, Scale
from mxtune.bench.progress import BenchProgress
from mxtune.bench.result import BenchResult
from mxtune.diagnose.logs import premap_evidence
from mxtune.engines.base import Engine, Request
from mxtune.engines.benchmark import NoRoomError
from mxtune.errors import InputError, MxtuneError
from mxtune.files import empty_folder
from mxtune.jobs import Cluster, Job, JobResult
from mxtune.launchers.base import Launcher
from mxtune.naming import counted
from mxtune.profiles.logs import read_logs
from mxtune.results import Failure
from mxtune.runs.store import now
from mxtune.sweep import preflight, wiring
from mxtune.sweepfile.file import SweepFile

Say = Callable[[str], None]


def run_launched(sweep: SweepFile, name: str, ladder: Ladder, out: Path, say: Say) -> BenchResult:
    """`name` is the sweep file's, for advice. The file's own cases are left aside."""
    scale = TPU_SCALE if sweep.engine.compiles_for_tpu(sweep.setup()) else CPU_SCALE
    sweep = _for_one_launch(sweep, ladder, scale)
    wiring.refuse_impossible(sweep)
    engine = wiring.make_engine(sweep)
    wiring.make_launcher(sweep, "00000000", out / "launcher", say)  # a bench that cannot start leaves no folder
    with folder.open_folder(out) as bench_id:
        launcher = wiring.make_launcher(sweep, bench_id, out / "launcher", say)
        try:
            request = ladder.request(scale, sweep.baseline_flags, empty_folder(out / "launch"))
            launch = _launch(sweep, engine, launcher, request, empty_folder(out / "preflight"), say)
            return folder.store(conclude(replace(launch, sweep_name=name)), out)
        except NoRoomError as error:
            raise InputError(f"{error.cause}; lower the top of --sizes") from None
        finally:
            launcher.release()


def _for_one_launch(sweep: SweepFile, ladder: Ladder, scale: Scale) -> SweepFile:
    """The budget bounds how long hosts may be held. A run timeout that the file sets stays."""
    if "run" not in sweep.tables.timeouts.model_fields_set:
        sweep = sweep.changed("timeouts", run=scale.timeout)
    sweep = sweep.changed("search", launches=1, confirm=0)
    return replace(sweep, cases=ladder.cases(scale, sweep.cluster.slices))


def _launch(
    sweep: SweepFile, engine: Engine, launcher: Launcher, request: Request, checks: Path, say: Say
) -> BenchLaunch:
    flags, logs, started = request.flags, request.folder / "logs", now()
    local = sweep.launcher.local or not sweep.engine.needs_hosts
    cluster = Cluster(hosts=launcher.hold(), run=launcher.run, local=local)
    say(f"Checking {counted(len(cluster.hosts), 'host')} for the {sweep.engine.name} engine.")
    snapshots = preflight.prepare_hosts(sweep, cluster, [flags], checks)
    inventory = engine.check(cluster, [flags], checks)

    progress = BenchProgress(sweep.cases, say)
    sent = {}

    def run_watched(job: Job) -> JobResult:
        result = launcher.run(replace(job, watch=progress.watch))
        sent.update({host.host.name: host.sent_bytes for host in result.hosts})
        return result

    outcome = engine.measure(replace(cluster, run=run_watched), request)
    if isinstance(outcome, Failure):
        raise MxtuneError(f"the launch failed: {outcome.message} (logs are in {logs})")
    has_logs = sweep.measured_on == "tpu" and any(logs.glob("*/*"))
    exhausted = has_logs and premap_evidence(read_logs([logs])).exhausted
    return BenchLaunch(
        started=started,
        measured_on=sweep.measured_on,
        inventory=replace(inventory, findings=(*sweep.notes, *inventory.findings)),
        slices=sweep.cluster.slices,
        hosts=[host.name for host in cluster.hosts],
        cases=sweep.cases,
        swap_bytes=request.swap_bytes,
        measurement=outcome,
        shown=HostsShown(flags=flags, snapshots=snapshots, sent_bytes=sent, premap_exhausted=exhausted),
    )

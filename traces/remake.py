"""Remakes the sample profiles beside this file: python traces/remake.py"""

import gzip
import shutil
import tempfile
from pathlib import Path

from mxtune.engines.base import Request, Setup
from mxtune.engines.emulated import EmulatedEngine
from mxtune.engines.settings import BenchmarkSettings, EmulatedSettings
from mxtune.engines.simulated.presets import PRESETS
from mxtune.engines.simulated.profile import Scene, write_profiles
from mxtune.flags.flagset import FlagSet
from mxtune.flags.table import PREMAP
from mxtune.jobs import Cluster
from mxtune.launchers.base import Reservation
from mxtune.launchers.local import LocalLauncher
from mxtune.profiles.xplane.schema import XSpace
from mxtune.results import Failure
from mxtune.units import GiB, MiB
from mxtune.workload import Case

HERE = Path(__file__).parent
SMALL_JOB = (
    Case(name="gradients", op="all_reduce", bytes=16 * MiB, calls=2, in_flight=2),
    Case(name="weights", op="all_gather", bytes=2 * MiB, calls=3),
)
LARGE_JOB = (
    Case(name="gradients", op="all_reduce", bytes=GiB, calls=3, in_flight=3, dtype="bf16"),
    Case(name="weights", op="all_gather", bytes=16 * MiB, dtype="bf16"),
)


def emulate(flags: dict, scratch: Path) -> None:
    launcher = LocalLauncher(Reservation(name="samples", slices=2, hosts_per_slice=1, state=scratch))
    try:
        cluster = Cluster(hosts=launcher.hold(), run=launcher.run, local=True)
        engine = EmulatedEngine(Setup(cases=SMALL_JOB, slices=2), BenchmarkSettings(samples=3), EmulatedSettings())
        engine.check(cluster, [FlagSet(flags)], scratch / "check")
        outcome = engine.measure(cluster, Request(number=0, name="sample", flags=FlagSet(flags), folder=scratch))
    finally:
        launcher.release()
    if isinstance(outcome, Failure):
        raise SystemExit(outcome.message)


def simulate(flags: dict, scratch: Path, straggler: int | None = None) -> None:
    scene = Scene(cases=LARGE_JOB, flags=FlagSet(flags), slices=3, preset=PRESETS["v6e"], straggler=straggler)
    write_profiles(scene, scratch)


def anonymous(profile: Path, host: str) -> bytes:
    """Without the record of this machine's settings and flows, which is on the lines named Grpc*."""
    space = XSpace.FromString(profile.read_bytes())
    space.hostnames[:] = [host]
    for plane in space.planes:
        for line in [line for line in plane.lines if line.name.startswith("Grpc")]:
            plane.lines.remove(line)
    return gzip.compress(space.SerializeToString(deterministic=True), mtime=0)


SAMPLES = {
    "emulated-healthy": lambda scratch: emulate({}, scratch),
    "emulated-zero-copy-off": lambda scratch: emulate({"megascale_grpc_use_event_engine_allocator": False}, scratch),
    "simulated-premap-starved": lambda scratch: simulate({PREMAP.name: 16 * GiB}, scratch),
    "simulated-straggler": lambda scratch: simulate({PREMAP.name: 48 * GiB}, scratch, straggler=1),
}


def main() -> None:
    for name, make in SAMPLES.items():
        with tempfile.TemporaryDirectory() as scratch:
            make(Path(scratch))
            shutil.rmtree(HERE / name, ignore_errors=True)
            (HERE / name).mkdir()
            for index, profile in enumerate(sorted(Path(scratch).rglob("*.xplane.pb"))):
                (HERE / name / f"host-{index}.xplane.pb.gz").write_bytes(anonymous(profile, f"host-{index}"))
        print(HERE / name)


if __name__ == "__main__":
    main()

"""The log rules, and the way from a job's profile to its sweep, on libtpu's real runtime."""

import re

import pytest

from mxtune.engines.emulated.engine import EmulatedEngine
from mxtune.engines.emulated.settings import EmulatedSettings
from mxtune.engines.settings import BenchmarkSettings
from mxtune.flags.table import CHUNK_SIZE, PREMAP
from mxtune.sweepfile.file import load_sweep
from mxtune.units import MiB
from mxtune.workload import Case
from tests.engines.rig import local_cluster, make_request, make_setup, measured
from tests.support import old_libtpu

pytestmark = pytest.mark.libtpu

JOB = """
cluster = { engine = "emulated", slices = 2 }
baseline.flags = "--megascale_grpc_premap_memory_bytes=1073741824"
case = [{ op = "all_reduce", bytes = "16MiB", calls = 2 }, { op = "permute", bytes = "1MiB" }]
search = { launches = 1, confirm = 0 }
benchmark = { samples = 2, warmup = 1 }
"""


@pytest.mark.parametrize("release", ["newest", "oldest"])
def test_a_starved_premap_shows_in_the_log_alone(cli, tmp_path, release):
    env = {"PYTHONPATH": str(old_libtpu())} if release == "oldest" else {}
    setup = make_setup(Case(name="a", op="all_reduce", bytes=16 * MiB), env=env)
    request = make_request(tmp_path, profile=True, **{PREMAP.name: 8 * MiB, CHUNK_SIZE.name: "0x100000"})
    with local_cluster(tmp_path) as cluster:
        measured(
            EmulatedEngine(setup, BenchmarkSettings(samples=1, warmup=0), EmulatedSettings()).measure(cluster, request)
        )
    job = request.folder
    hosts = cli("diagnose", "trace", job, "--json").json["hosts"]
    assert [(host["map_dma_steady"], host["memory_copies"]) for host in hosts] == [(0, 0)] * 2
    result = cli("diagnose", "log", job, "--json").json
    [finding] = result["findings"]
    assert (finding["rule"], len(finding["evidence"]["hosts"])) == ("premap-exhausted", 2)
    assert finding["flags"][PREMAP.name] >= 8 * MiB + finding["evidence"]["failed_allocation"] > 8 * MiB
    assert (result["flags"][PREMAP.name], result["flags"][CHUNK_SIZE.name]) == (8 * MiB, MiB)


def test_a_healthy_job_is_diagnosed_and_gives_its_own_sweep(cli, tmp_path):
    job = tmp_path / "job"
    (tmp_path / "job.toml").write_text(JOB)
    done = cli("sweep", tmp_path / "job.toml", "--out", job)
    assert done.returncode == 0, done.stderr
    logs = cli("diagnose", "log", job, "--json").json
    assert (logs["status"], logs["findings"]) == ("ok", [])
    assert [host["pool"] for host in logs["hosts"]] == [1024 * MiB] * 2
    assert cli("diagnose", "trace", job, "--json").json["multislice"]

    file = tmp_path / "sweep.toml"
    assert cli("init", "--from", job, "-o", file).returncode == 0
    assert load_sweep(file).cases == load_sweep(tmp_path / "job.toml").cases
    file.write_text(re.sub(r"(?m)^(launches|confirm) = \d+", r"\1 = 4", file.read_text()))
    assert cli("sweep", file, "--out", tmp_path / "run", "--json").json["launches"]["failed"] == 0

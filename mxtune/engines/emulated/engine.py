"""The `emulated` engine: libtpu's own MegaScale runtime between CPU processes, inside a private network."""

import ipaddress
import platform
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mxtune.engines.base import EngineKind, Inventory, Request, Setup
from mxtune.engines.benchmark import Benchmark, run_worker
from mxtune.engines.emulated.settings import EmulatedSettings
from mxtune.engines.libtpu_env import libtpu_env
from mxtune.engines.preflight import HostSurvey, survey_hosts
from mxtune.engines.settings import BenchmarkSettings
from mxtune.errors import InputError
from mxtune.flags.flagset import FlagSet
from mxtune.flags.table import release
from mxtune.jobs import PRIVATE_ADDRESS, Cluster, PrivateNetwork
from mxtune.results import Failure, Measurement
from mxtune.worker.spec import Spec

OLDEST_LIBTPU, NEWEST_LIBTPU = "0.0.42.1", "0.0.55"

# Without root, zero-copy sends run into the locked-memory limit and hang. This is for launches only, never for output.
EMULATION_FLAGS = FlagSet({"rpc_zerocopy_min_bytes": 2_000_000_000})

# With these, libtpu starts where there is no TPU, and asks the cloud's metadata server nothing. On a TPU host they
# would stop it from finding its slice.
EMULATION_ENV = {
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}

_ALTERNATIVE = 'use engine = "simulated", which runs anywhere'
_INSTALL = "pip install 'mxtune[emulate]'"
_FIRST_PORT, _PORTS = 20000, 12000  # below those that Linux hands out


def why_unavailable() -> str | None:
    """Why this machine cannot run the emulation, with the alternative; None if its system and its libtpu will do."""
    system = f"{platform.system()} {platform.machine()}"
    if system != "Linux x86_64":
        return _why_not(system, None)
    from mxtune.worker import machine

    return _why_not(system, machine.versions().get("libtpu"))


def _why_not(system: str, libtpu: str | None) -> str | None:
    if system != "Linux x86_64":
        return f"the emulated engine needs Linux on x86-64, and this is {system}; {_ALTERNATIVE}"
    if libtpu is None:
        return f"the emulated engine needs the libtpu package; {_INSTALL}, or {_ALTERNATIVE}"
    if not release(OLDEST_LIBTPU) <= release(libtpu) <= release(NEWEST_LIBTPU):
        supported = f"libtpu {OLDEST_LIBTPU} to {NEWEST_LIBTPU}"
        return f"the emulated engine needs {supported}, and this is {libtpu}; {_INSTALL}, or {_ALTERNATIVE}"
    return None


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


class EmulatedEngine:
    def __init__(self, setup: Setup, benchmark: BenchmarkSettings, settings: EmulatedSettings) -> None:
        self._setup, self._settings = setup, settings
        self._benchmark = Benchmark(setup=setup, settings=benchmark, platform="emulated")
        self._libtpu: str | None = None

    def check(self, cluster: Cluster, flag_sets: Sequence[FlagSet], folder: Path) -> Inventory:
        if not cluster.local:
            self._check_remote(cluster)
        survey = survey_hosts(self._setup, cluster, flag_sets, folder, private_network=self._network(cluster))
        _check_hosts(survey, cluster)
        versions = survey.versions(("libtpu",))
        self._libtpu = versions["libtpu"]
        survey.require_flags_accepted()
        sharers = len(cluster.hosts) if cluster.local else 1
        self._benchmark.require_room(min(report["memory"] for report in survey.reports.values()) // sharers)
        return Inventory(versions=versions, hardware=survey.first["cpu"], runtime="libtpu", findings=survey.findings())

    def measure(self, cluster: Cluster, request: Request) -> Measurement | Failure:
        hosts = cluster.hosts
        ports = 1 + 2 * len(hosts)  # the meeting's, and two for each runtime
        spec = replace(
            self._benchmark.spec(hosts, request),
            addresses=tuple(PRIVATE_ADDRESS if cluster.local else host.address for host in hosts),
            port=_FIRST_PORT + request.number % (_PORTS // ports) * ports,
        )
        job = self._benchmark.job(
            "measure", hosts, request, spec, lambda rank: self._env(spec, rank, request.flags), self._network(cluster)
        )
        answers = run_worker(cluster, job, self._libtpu)
        if isinstance(answers, Failure):
            return answers
        if spec.profiled:
            from mxtune.engines.emulated.profile import finish_profile

            for host in spec.profiled:
                finish_profile(request.folder / spec.profile_file(host), host, **answers[host]["profile"])
        return self._benchmark.measurement(answers)

    def _env(self, spec: Spec, rank: int, flags: FlagSet) -> dict[str, str]:
        return {
            "XLA_FLAGS": "",
            **self._setup.env,
            **EMULATION_ENV,
            **libtpu_env(EMULATION_FLAGS.merged(flags)),
            "OPENBLAS_NUM_THREADS": "1",
            "MEGASCALE_NUM_SLICES": str(spec.slices),
            "MEGASCALE_SLICE_ID": str(rank // spec.hosts_per_slice),
            "MEGASCALE_COORDINATOR_ADDRESS": f"{spec.addresses[0]}:{spec.port + 1}",
            "MEGASCALE_PORT": str(spec.port + 1 + rank),
            "MEGASCALE_DEBUG_PORT": str(spec.port + 1 + len(spec.hosts) + rank),
        }

    def _network(self, cluster: Cluster) -> PrivateNetwork | None:
        return PrivateNetwork(bits_per_second=self._settings.link_rate) if cluster.local else None

    def _check_remote(self, cluster: Cluster) -> None:
        if self._settings.link_rate:
            raise InputError("[emulated] link_rate works under the local launcher only; remove it, and shape the link")
        for host in cluster.hosts:
            if _is_loopback(host.address):
                fix = 'name the hosts by other addresses, or use launcher = "local"'
                raise InputError(f"the runtime does not serve on {host.address}, the address of {host.name}; {fix}")


def _check_hosts(survey: HostSurvey, cluster: Cluster) -> None:
    for name, report in survey.reports.items():
        if why := _why_not(report["system"], report["versions"].get("libtpu")):
            raise InputError(why if cluster.local else f"{name}: {why}")
        if report["way_out"]:
            raise InputError(
                f"the emulation serves without authentication, so it needs a private network, but {name} has "
                f'{report["way_out"]}; use launcher = "local", which makes one'
            )
        if report["has_tpu"] and not cluster.local:
            raise InputError(
                f'{name} is a TPU host, which the emulation\'s settings must not reach; use engine = "jax"'
            )
    survey.require(("numpy",), "install it, or name another interpreter as [cluster] python")


EMULATED = EngineKind(
    name="emulated",
    summary="libtpu's MegaScale runtime between CPU processes here; its times say nothing about TPUs",
    build=lambda setup: EmulatedEngine(setup, setup.table(BenchmarkSettings), setup.table(EmulatedSettings)),
    measured_on=lambda setup: "emulation",
    tables={"benchmark": BenchmarkSettings, "emulated": EmulatedSettings},
    devices_per_host=lambda setup: 1,
    harms_tpu_hosts=lambda setup: True,
    needs_private_network=lambda setup: True,
    why_not_here=lambda setup: why_unavailable(),
    most_local_hosts=8,
)

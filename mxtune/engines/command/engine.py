"""The `command` engine: the user's own job, timed from its output."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from mxtune.engines.base import EngineKind, Inventory, Request, Setup
from mxtune.engines.command.metric import MetricError, as_seconds, find_matches, read_seconds
from mxtune.engines.command.settings import CommandSettings
from mxtune.engines.failures import PIECE_TOO_LARGE, classify, hidden_rejection, host_failure
from mxtune.engines.libtpu_env import libtpu_env
from mxtune.engines.output import read_output
from mxtune.engines.preflight import SurveyError, survey_hosts, unchecked
from mxtune.errors import InputError
from mxtune.flags.flagset import FlagSet
from mxtune.jobs import PYTHON, SCRATCH, Cluster, Host, HostResult, Job, Process
from mxtune.naming import name_some
from mxtune.results import Failure, Measurement, Timing

PROFILE_FOLDER = f"{SCRATCH}/out"

_A_PYTHON = re.compile(r"python[\d.]*")
_EXAMPLE = r"""
[command]                   # started afresh for each launch, in this folder, with LIBTPU_INIT_ARGS set
run = ["python3", "train.py"]
metric = 'completed step: \d+, seconds: (?P<value>[\d.]+)'    # finds a step's seconds; this one fits MaxText
skip = 3                    # first matches to drop as warm-up
"""


class CommandEngine:
    def __init__(self, setup: Setup, settings: CommandSettings) -> None:
        self._setup, self._settings = setup, settings
        self._cases = [case.name for case in setup.cases]
        self._libtpu: str | None = None
        if not settings.names_cases and len(self._cases) != 1:
            raise InputError(f"[command] metric must tell {len(self._cases)} cases apart; add a group (?P<case>\\w+)")

    def check(self, cluster: Cluster, flag_sets: Sequence[FlagSet], folder: Path) -> Inventory:
        """The job needs neither jax nor libtpu, nor even Python. On this machine libtpu is never loaded."""
        program = self._find_program() if cluster.local else self._settings.run[0]
        runs_from_anywhere = program.startswith(("/", "~/")) or "/" not in program
        is_python = runs_from_anywhere and _A_PYTHON.fullmatch(os.path.basename(program))
        if cluster.local and not is_python:
            return Inventory()
        offered = None if cluster.local else flag_sets
        try:
            survey = survey_hosts(self._setup, cluster, offered, folder, python=program if is_python else PYTHON)
        except SurveyError as error:
            return Inventory(findings=(unchecked(f"the job's jax and libtpu went unchecked: {error}"),))
        versions = survey.versions()
        self._libtpu = versions.get("libtpu")
        survey.require_flags_accepted()
        return Inventory(versions=versions, findings=survey.findings())

    def measure(self, cluster: Cluster, request: Request) -> Measurement | Failure:
        hosts = cluster.hosts[:1] if cluster.local else cluster.hosts
        job = Job(
            processes=tuple(self._process(host, request, cluster.local) for host in hosts),
            folder=request.folder,
            start_timeout=self._setup.start_timeout,
            run_timeout=self._setup.run_timeout,
            number=request.number,
            stop_marker=PIECE_TOO_LARGE,
            keep=(self._settings.metric,),
            coordinated=not cluster.local,
        )
        result = cluster.run(job)
        return classify(result, self._libtpu) or self._read(result.hosts)

    @property
    def _local_folder(self) -> Path:
        return self._setup.folder.absolute() / os.path.expanduser(self._settings.cwd or "")

    def _find_program(self) -> str:
        folder, program = self._local_folder, os.path.expanduser(self._settings.run[0])
        if not folder.is_dir():
            raise InputError(f"[command] cwd: there is no folder {folder}; correct the path")
        path = self._setup.env.get("PATH", os.environ.get("PATH", os.defpath))
        search = os.pathsep.join(str(folder / entry) for entry in path.split(os.pathsep))
        if found := shutil.which(folder / program if "/" in program else program, path=search):
            return str(found)
        if os.path.isfile(folder / program):
            fix = f'make it executable and write "./{program.removeprefix("./")}", or put its interpreter first'
        else:
            fix = "give each word as an item of its own" if " " in program else "check its name, and the PATH"
        raise InputError(f"[command] run: cannot run {program!r} in {folder}; {fix}")

    def _process(self, host: Host, request: Request, local: bool) -> Process:
        def fill(text: str) -> str:
            return text.replace("{launch}", request.name).replace("{profile_dir}", PROFILE_FOLDER)

        env = {
            **libtpu_env(request.flags),
            "TPU_LOG_DIR": f"{SCRATCH}/out/logs/{host.name}",  # in case the job sends its stderr elsewhere
            **{name: fill(value) for name, value in self._setup.env.items()},
            "MXTUNE_LAUNCH": request.name,
            "MXTUNE_PROFILE_DIR": PROFILE_FOLDER,
        }
        argv = tuple(map(fill, self._settings.run))
        cwd = str(self._local_folder) if local else self._settings.cwd or "."
        if not cwd.startswith(("/", "~")):
            argv, cwd = _in_relative_folder(argv, self._setup.folder.absolute(), cwd), "."
        return Process(host=host, argv=argv, env=env, cwd=cwd)

    def _read(self, hosts: Sequence[HostResult]) -> Measurement | Failure:
        """A host that prints no timing, as is usual for all but the first, is passed over."""
        found = {host.host: find_matches(read_output(host.output), self._settings, self._cases) for host in hosts}
        timings = {}
        for case in self._cases:
            printers = [host for host in hosts if case in found[host.host]]
            if not printers:
                missing = host_failure("no-output", self._explain_missing(case, found), hosts[0])
                return hidden_rejection(hosts, self._libtpu) or missing
            series = []
            for host in printers:
                try:
                    series.append(read_seconds(case, found[host.host][case], self._settings.skip))
                except MetricError as error:
                    return host_failure(error.kind, f"{host.host.name}: {error}", host)
            firsts = [as_seconds(found[host.host][case][0]) or 0 for host in printers]
            first_call = max(firsts) if self._settings.skip else None
            timings[case] = Timing(samples=_slowest(series), first_call=first_call or None, warmup=self._settings.skip)
        return Measurement(timings=timings)

    def _explain_missing(self, case: str, found: Mapping[Host, Mapping[str, Sequence[str]]]) -> str:
        if named := sorted({name for matches in found.values() for name in matches}):
            return f"the job printed no time for case {case}, only for {name_some(named)}; check the cases' names"
        return f"the job ended well, but nothing that it printed matches '{self._settings.metric}'; check the metric"


def _in_relative_folder(argv: Sequence[str], start: Path, folder: str) -> tuple[str, ...]:
    """`argv`, to run in `folder` under `start`; on a host that does not share our files, under where it begins."""
    home = "~/" if argv[0].startswith("~/") else ""
    script = f'cd "$1/$2" 2>/dev/null || cd "./$2" || exit; shift 2; exec {home}"$@"'
    return "sh", "-c", script, "sh", str(start), folder, argv[0].removeprefix(home), *argv[1:]


def _slowest(series: Sequence[Sequence[float]]) -> tuple[float, ...]:
    """Each sample on the host that was slowest in it."""
    longest = max(map(len, series))
    return tuple(max(each[index] for each in series if index < len(each)) for index in range(longest))


COMMAND = EngineKind(
    name="command",
    summary="your own job, timed from its output",
    build=lambda setup: CommandEngine(setup, setup.table(CommandSettings)),
    measured_on=lambda setup: "command",
    tables={"command": CommandSettings},
    needs_table=True,
    own_job=True,
    one_number=lambda setup: not setup.table(CommandSettings).names_cases,
    compiles_for_tpu=lambda setup: setup.platform == "tpu" and not setup.local,
    example=_EXAMPLE,
    to_fill_in="put your job's command and its step-time pattern under [command]",
)

"""The sweep file, checked and resolved."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mxtune.errors import InputError
from mxtune.files import read_text
from mxtune.flags.flagset import FlagSet
from mxtune.flags.parse import read_flags
from mxtune.hosts.budget import MemoryBudget
from mxtune.results import MeasuredOn
from mxtune.search.problem import Problem
from mxtune.search.space import Entry
from mxtune.sweep import syntax
from mxtune.sweep.schema import VERSION, BaselineTable, CaseTable, ClusterTable, Document, SearchTable, check_engine
from mxtune.sweep.space_table import read_space, write_space
from mxtune.workload import Case, case_name

NOT_STORED = "(not stored)"


@dataclass(frozen=True, kw_only=True)
class SweepFile:
    """`tables` is the file as typed; the other fields are what it comes to. Relative paths start at `folder`."""

    tables: Document
    folder: Path
    baseline_flags: FlagSet
    cases: tuple[Case, ...]
    space: Mapping[str, Entry] | None

    @property
    def cluster(self) -> ClusterTable:
        return self.tables.cluster

    @property
    def search(self) -> SearchTable:
        return self.tables.search

    @property
    def measured_on(self) -> MeasuredOn:
        if self.cluster.engine == "jax":
            return "tpu" if self.cluster.platform == "tpu" else "cpu"
        places: dict[str, MeasuredOn] = {"emulated": "emulation", "simulated": "simulation", "command": "command"}
        return places[self.cluster.engine]

    def budget(self) -> MemoryBudget:
        """What the file alone says of a host's memory."""
        return MemoryBudget(ram=self.cluster.host_memory, reserved=self.cluster.reserved_memory)

    def problem(self, libtpu: str | None = None, budget: MemoryBudget | None = None) -> Problem:
        return Problem(
            cases=self.cases,
            slices=self.cluster.slices,
            baseline=self.baseline_flags,
            space=self.space,
            on_tpu=self._on_tpu(),
            own_job=self.cluster.engine == "command",
            libtpu=libtpu,
            budget=budget or self.budget(),
            seed=self.search.seed,
            sampler=self.search.sampler,
        )

    def _on_tpu(self) -> bool:
        """Whether the TPU compiler has a say, so that host reduction is worth varying."""
        if self.cluster.engine == "simulated":
            return self.tables.simulated.preset != "cpu"
        if self.cluster.engine == "command":
            return self.cluster.platform == "tpu" and self.cluster.launcher != "local"
        return self.measured_on == "tpu"

    def resolved(self) -> dict[str, Any]:
        """The tables in use, with every default, size and name spelt out, but no variable's value."""
        engine = self.cluster.engine
        used = {"version", "cluster", "search", "timeouts", engine, self.cluster.launcher}
        used |= {"benchmark"} if engine in ("jax", "emulated") else set()
        tables = self.tables.model_dump(mode="json", include=used, exclude_none=True)
        tables["baseline"] = {"flags": str(self.baseline_flags)}
        tables["case"] = [{key: value for key, value in vars(case).items() if value} for case in self.cases]
        if self.space is not None:
            tables["space"] = write_space(self.space)
        if self.tables.env:
            tables["env"] = dict.fromkeys(self.tables.env, NOT_STORED)
        return tables


def load_sweep(path: Path, engine: str | None = None) -> SweepFile:
    """Read a sweep file, with `engine` in place of its own if given. Any fault is an `InputError`."""
    engine = None if engine is None else check_engine(engine)
    text = read_text(path)
    try:
        tables = syntax.tidy_keys(Document, syntax.parse_toml(text))
        if engine is not None and isinstance(tables.get("cluster"), dict):
            tables["cluster"]["engine"] = engine
        return sweep_from_tables(tables, path.absolute().parent)
    except (ValueError, InputError) as error:
        raise InputError(f"{path}: {error}") from None


def sweep_from_tables(tables: Mapping[str, Any], folder: Path) -> SweepFile:
    """Raises `ValueError` or `InputError`, naming the key."""
    version = str(tables.get("version", VERSION))
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(f"version: {version} is newer than this mxtune reads; upgrade mxtune, or write version = 1")
    document = syntax.validate(Document, tables)
    for choice in ("engine", "launcher"):
        name = getattr(document.cluster, choice)
        if getattr(document, name, True) is None:
            raise ValueError(
                f'cluster.{choice}: "{name}" needs a [{name}] table; add one, as in the examples in sweeps/'
            )
    return SweepFile(
        tables=_with_host_count(document),
        folder=folder,
        baseline_flags=_baseline(document.baseline, folder),
        cases=_cases(document),
        space=None if document.space is None else read_space(document.space),
    )


def _with_host_count(document: Document) -> Document:
    """Where the launcher's table names a topology, that gives the hosts per slice unless the file does."""
    cluster = document.cluster
    table = document.topology_table
    if table is None or "hosts_per_slice" in cluster.model_fields_set or not (counts := table.host_counts()):
        return document
    return document.model_copy(update={"cluster": cluster.model_copy(update={"hosts_per_slice": counts[0]})})


def _baseline(table: BaselineTable, folder: Path) -> FlagSet:
    if table.script is None:
        return read_flags(table.flags or "", "baseline.flags")
    from mxtune.flags.sources import flags_from_file  # its parsers are slow to import

    try:
        return flags_from_file(folder / Path(table.script).expanduser())
    except InputError as error:
        raise ValueError(f"baseline.script: {error}") from None


def _cases(document: Document) -> tuple[Case, ...]:
    tables = document.case
    if document.cluster.engine == "command" and document.command:
        if not document.command.names_cases:
            return (_whole_job(tables),)
        if not tables:
            raise ValueError("command.metric has a case group, but no [[case]] table; add one for each name it finds")
    elif not tables:
        raise ValueError('there is no case to time; add a [[case]] table with op = "all_reduce" and bytes = "32MiB"')
    cases: list[Case] = []
    for number, table in enumerate(tables, 1):
        if not table.op and (document.cluster.engine != "command" or not table.name):
            raise ValueError(f'case[{number}]: op and bytes are missing; add op = "all_reduce" and bytes = "32MiB"')
        taken = {case.name for case in cases}
        if table.name in taken:
            raise ValueError(f"case[{number}].name: {table.name!r} is used twice; give each case its own name")
        taken |= {other.name for other in tables if other.name}
        cases.append(_case(table, table.name or case_name(table.op, table.bytes or 0, taken)))
    return tuple(cases)


def _whole_job(tables: tuple[CaseTable, ...]) -> Case:
    """A job that prints one number. Cases that describe several collectives stay in the file for the other engines."""
    return _case(tables[0], tables[0].name or "job") if len(tables) == 1 else Case(name="job")


def _case(table: CaseTable, name: str) -> Case:
    calls = int(table.calls) if table.calls == int(table.calls) else table.calls
    return Case(
        name=name, op=table.op, bytes=table.bytes or 0, calls=calls, in_flight=table.in_flight, dtype=table.dtype
    )

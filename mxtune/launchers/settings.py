"""The sweep file's ``[ssh]``, ``[jobset]``, ``[ray]`` and ``[slurm]`` tables."""

import hashlib
import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, field_serializer, model_validator

from mxtune.errors import InputError
from mxtune.launchers.base import Reservation
from mxtune.launchers.tpu_types import TpuSlice, names_a_size, read_xpk_type
from mxtune.launchers.tpus import CHIPS_PER_HOST, count_chips, find_accelerator, parse_topology
from mxtune.tables import Count, Duration, Table

_OPTION_AND_VALUE = re.compile(r"(?!-o\s+\w+[=\s])-[\w-]+\s")  # ssh takes "-o Name=a b" whole


def _shaped(pattern: str, fix: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value.strip()):
            raise ValueError(f"{value!r} is not valid; {fix}")
        return value.strip()

    return AfterValidator(check)


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise ValueError(f'{text!r} has an unclosed quote; close it, or write a list, such as ["-p", "2222"]') from None


def _words(value: object) -> object:
    """Options mean what they would in a shell, as one string or as a list of such items as ``"--qos high"``."""
    if isinstance(value, str):
        return _split(value)
    if not isinstance(value, list | tuple):
        return value
    items = [str(item) if type(item) is int else item for item in value]
    return [word for item in items for word in (_split(item) if _OPTION_AND_VALUE.match(str(item)) else [item])]


def _starts_with_an_option(words: tuple[str, ...]) -> tuple[str, ...]:
    """A client would take a bare first word for its host, its script or its command."""
    if words and not words[0].startswith("-"):
        raise ValueError(f"{words[0]!r} is not an option; write it with its dashes, as on the command line")
    return words


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _argument(value: str) -> str:
    if "\0" in value:
        raise ValueError(f"{value!r} holds a NUL character; remove it")
    return value


def _name(value: str) -> str:
    name = value.strip()
    if not name or not name.isprintable() or re.search(r"[\s,]", name):
        raise ValueError(f'{value!r} is not one name; give each its own quotes, as in ["a", "b"]')
    return name


def _refusing(fixes: Mapping[str, str]) -> AfterValidator:
    def check(options: tuple[str, ...]) -> tuple[str, ...]:
        for option in options:
            name = option.partition("=")[0] if option.startswith("--") else option[:2]
            for names, fix in fixes.items():
                if name in names.split():
                    raise ValueError(f"{option!r} is not for this list; {fix}")
        return options

    return AfterValidator(check)


_NODES = {"-N --nodes -n --ntasks --ntasks-per-node": "set `slices` and `hosts_per_slice` in [cluster]"}
_SBATCH_OWN = {
    **_NODES,
    "-t --time": "set `deadline`",
    "-p --partition": "set `partition`",
    "-M --clusters": "set the variable SLURM_CLUSTERS",
    "-J --job-name -a --array -W --wait -H --hold --wrap --test-only": "remove it, since mxtune runs this job",
}
_GCLOUD_OWN = {
    "--worker --command --output-directory --dry-run": "remove it, since mxtune runs its own command on each worker",
}
_SRUN_OWN = {
    **_NODES,
    "--export": "put variables in [env], since Slurm cuts these at commas",
    "-i --input -o --output -l --label --pty -w --nodelist --jobid": "remove it, since mxtune runs this step",
}


def _template_source(value: str) -> str:
    """A file's name, or YAML of several lines."""
    if not value.strip() or "\0" in value:
        raise ValueError("it is neither a file's name nor YAML; name the file that holds your pod template or JobSet")
    is_yaml = "\n" in value.strip() or ("\n" in value and ": " in value)
    return value if is_yaml else value.strip()


def _policy(value: object) -> object:
    if value is False or (isinstance(value, str) and value.strip().lower() in ("", "none", "false")):
        return False
    if not isinstance(value, str) or not re.fullmatch(_LABEL, value.strip()):
        raise ValueError(f"{value!r} is not valid; write the policy's name, or false for none")
    return value.strip()


_LABEL = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"

Line = Annotated[str, _shaped(r"[^\x00-\x1f\x7f]+", "write one line of text")]
Word = Annotated[str, _shaped(r"[^\s\x00-\x1f\x7f]+", "write a name with no spaces")]
Namespace = Annotated[str, _shaped(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "use up to 63 of a-z, 0-9 and inner '-'")]
Label = Annotated[str, _shaped(_LABEL, "use up to 63 letters, digits and inner '-_.'")]
ObjectName = Annotated[str, _shaped(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "use a-z, 0-9 and inner '-' or '.'")]
Argument = Annotated[str, AfterValidator(_argument)]
Options = Annotated[tuple[Argument, ...], BeforeValidator(_words), AfterValidator(_starts_with_an_option)]
Tpu = Annotated[str, AfterValidator(lambda name: find_accelerator(name).gke)]
Topology = Annotated[str, BeforeValidator(parse_topology)]
Name = Annotated[str, AfterValidator(_name)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]


class SshSettings(Table):
    """`hosts` holds one list for each slice, for ssh; `tpus` holds one name for each slice, for gcloud."""

    hosts: tuple[Names, ...] = ()
    addresses: tuple[Names, ...] = ()
    options: Options = ()
    tpus: Names = ()
    zone: Name | None = None
    project: Name | None = None
    gcloud_options: Annotated[Options, _refusing(_GCLOUD_OWN)] = ()

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if self.hosts and self.tpus:
            raise ValueError("both hosts and tpus are given; keep hosts for ssh, or tpus for gcloud")
        if self.hosts and (extra := [key for key in ("zone", "project", "gcloud_options") if getattr(self, key)]):
            raise ValueError(f"{extra[0]} is for gcloud, and hosts is for ssh; remove it, or name tpus instead")
        if clash := next((word for word in self.options if word in ("-n", "-N", "-f")), None):
            raise ValueError(f"{clash!r} in options would cut off ssh's input, which carries the launches; remove it")
        if odd := next((name for name in self.tpus if name.startswith("-")), None):
            raise ValueError(f"{odd!r} is not a TPU's name; put gcloud's options in gcloud_options")
        return self


class AllocationSettings(Table):
    """When the cluster takes the hosts back by itself: after `idle` with no driver, or after `deadline` in all."""

    deadline: Duration | None = None
    idle: Duration = 600

    def most_seconds(self, reservation: Reservation) -> float:
        return self.deadline or reservation.deadline


def _named_slice(table: object) -> TpuSlice | None:
    """The slice, if a table's accelerator is a type with a size."""
    name = table.get("accelerator") if isinstance(table, dict) else None
    return read_xpk_type(name) if isinstance(name, str) and names_a_size(name) else None


class SliceSettings(AllocationSettings):
    accelerator: Tpu | None = None
    topology: Topology | None = None

    @model_validator(mode="before")
    @classmethod
    def _type_gives_topology(cls, table: Any) -> Any:
        named = _named_slice(table)
        if named is None:
            return table
        topology = parse_topology(table.get("topology", named.topology))
        if count_chips(topology) != named.chips:
            raise ValueError(f"{table['accelerator']} is {named}, and topology says {topology}; remove one size")
        return {**table, "accelerator": named.accelerator.gke, "topology": topology}

    @model_validator(mode="after")
    def _slice_exists(self) -> Self:
        if (self.accelerator is None) != (self.topology is None):
            raise ValueError('accelerator and topology go together; give both, such as "v6e" and "4x4", or "v6e-16"')
        self.host_counts()
        return self

    def host_counts(self) -> tuple[int, ...]:
        """How many hosts such a slice can have, the usual number first; nothing if the table names no TPU."""
        if self.accelerator is None or self.topology is None:
            return ()
        return find_accelerator(self.accelerator).host_counts(self.topology)

    def chips_per_host(self, hosts_per_slice: int) -> int:
        """Zero if the table names no TPU. `InputError` if the slice does not have that many hosts."""
        if self.topology is None:
            return 0
        if hosts_per_slice not in self.host_counts():
            counts = " or ".join(map(str, self.host_counts()))
            raise InputError(
                f"[cluster] hosts_per_slice is {hosts_per_slice}, which does not fit a {self.topology} slice of "
                f"{self.accelerator}; set hosts_per_slice = {counts}"
            )
        return count_chips(self.topology) // hosts_per_slice

    def numa_nodes(self) -> int:
        """Of one host, as far as the TPU's type tells. Premap is mapped once on each."""
        if self.accelerator is None or self.topology is None or count_chips(self.topology) < CHIPS_PER_HOST:
            return 1
        return find_accelerator(self.accelerator).numa_nodes

    def tpu_slice(self, hosts_per_slice: int) -> TpuSlice | None:
        """None if the table names no TPU. `InputError` if the slice does not have that many hosts."""
        if not self.chips_per_host(hosts_per_slice) or self.accelerator is None or self.topology is None:
            return None
        return TpuSlice(accelerator=find_accelerator(self.accelerator), topology=self.topology, hosts=hosts_per_slice)


class JobSetSettings(SliceSettings):
    image: Word
    accelerator: Tpu
    topology: Topology
    namespace: Namespace | None = None
    context: Line | None = None
    queue: Label | None = None
    priority_class: ObjectName | None = None
    placement_policy: Annotated[str | Literal[False], BeforeValidator(_policy)] | None = None
    privileged: bool | None = None
    host_network: bool | None = None
    job_processes: Annotated[Count, Field(le=8)] | None = None
    pod_template: Annotated[str, AfterValidator(_template_source)] | None = None
    _named_hosts: int | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_named_hosts(cls, table: Any, validate: Any) -> Any:
        settings = validate(table)
        if named := _named_slice(table):
            settings._named_hosts = named.hosts
        return settings

    def host_counts(self) -> tuple[int, ...]:
        """A type's own count comes first: xpk's v6e-8 is two hosts, where a bare 2x4 is one."""
        return tuple(sorted(super().host_counts(), key=lambda count: count != self._named_hosts))

    @field_serializer("pod_template", when_used="json-unless-none")
    def _without_its_text(self, source: str) -> str:
        """An inline template may hold secrets, so a run folder keeps only enough to see that it changed."""
        if "\n" not in source:
            return source
        return f"(inline, {hashlib.sha256(source.encode(errors='replace')).hexdigest()[:16]})"

    @model_validator(mode="before")
    @classmethod
    def _refuse_by_name(cls, table: Any) -> Any:
        keys = table if isinstance(table, dict) else ()
        if "pathways" in keys:
            raise ValueError("pathways is not supported; remove it, and run JAX on each host")
        for key in ("dynamic_slicing", "sub_slicing", "super_slicing"):
            if key in keys:
                raise ValueError(f"{key} is not supported as a key; give the JobSet that uses it as pod_template")
        return table


class RaySettings(SliceSettings):
    address: Word | None = None
    resources: dict[Word, Annotated[float, Field(gt=0, strict=True, allow_inf_nan=False)]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _whole_hosts(self) -> Self:
        if self.accelerator and "TPU" in self.resources:
            raise ValueError("resources names TPU, but accelerator and topology already take every chip; remove it")
        return self


class SlurmSettings(AllocationSettings):
    partition: Word | None = None
    account: Word | None = None
    options: Annotated[Options, _refusing(_SBATCH_OWN)] = ()
    srun_options: Annotated[Options, _refusing(_SRUN_OWN)] = ()

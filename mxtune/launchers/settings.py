"""The sweep file's ``[ssh]``, ``[jobset]``, ``[ray]`` and ``[slurm]`` tables."""

import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mxtune.errors import InputError
from mxtune.launchers.base import Reservation
from mxtune.launchers.tpus import count_chips, find_accelerator, parse_topology
from mxtune.tables import Duration, Table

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
_SRUN_OWN = {
    **_NODES,
    "--export": "put variables in [env], since Slurm cuts these at commas",
    "-i --input -o --output -l --label --pty -w --nodelist --jobid": "remove it, since mxtune runs this step",
}

Line = Annotated[str, _shaped(r"[^\x00-\x1f\x7f]+", "write one line of text")]
Word = Annotated[str, _shaped(r"[^\s\x00-\x1f\x7f]+", "write a name with no spaces")]
Namespace = Annotated[str, _shaped(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "use up to 63 of a-z, 0-9 and inner '-'")]
Label = Annotated[
    str, _shaped(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?", "use up to 63 letters, digits and inner '-_.'")
]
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
    gcloud_options: Options = ()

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


class SliceSettings(AllocationSettings):
    accelerator: Tpu | None = None
    topology: Topology | None = None

    @model_validator(mode="after")
    def _slice_exists(self) -> Self:
        if (self.accelerator is None) != (self.topology is None):
            raise ValueError('accelerator and topology go together; give both, such as "v6e" and "4x4"')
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


class JobSetSettings(SliceSettings):
    image: Word
    accelerator: Tpu
    topology: Topology
    namespace: Namespace | None = None
    context: Line | None = None
    queue: Label | None = None
    placement_policy: Label | None = None
    pod_template: Line | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_by_name(cls, table: Any) -> Any:
        for key in ("dynamic_slicing", "sub_slicing", "super_slicing", "pathways"):
            if isinstance(table, dict) and key in table:
                raise ValueError(f"{key} is not supported; remove it, and use one whole node pool for each slice")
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

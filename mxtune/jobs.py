"""All that engines and launchers know of each other: a job to run on hosts, and how it ended."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mxtune.errors import InputError

# Each host replaces these in a process's arguments and environment. No user's text can hold a NUL.
PYTHON = "\0python\0"
SCRATCH = "\0scratch\0"

PRIVATE_ADDRESS = "192.0.2.1"  # reserved for documentation; it exists only inside a private network

Sign = Literal["joined", "failed", "finished"]  # what a job's output can show of the whole job


@dataclass(frozen=True, kw_only=True)
class Host:
    """A held host. `name` is unique and safe as a file name; `address` is how its peers reach it.

    `identity` differs when a resumed sweep has been given another machine under the same name. `tenancy` differs when
    the same machine is held anew, as by a new pod, and has lost what was installed.
    """

    name: str
    address: str
    slice_id: int
    worker_id: int
    identity: str = ""
    tenancy: str = ""


@dataclass(frozen=True, kw_only=True)
class Process:
    """What to start on one host. `env` wins over the host's own; `cwd` is the scratch folder unless given."""

    host: Host
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None


@dataclass(frozen=True, kw_only=True)
class PrivateNetwork:
    """Asks that processes on this machine share a new network namespace, with `PRIVATE_ADDRESS` on loopback."""

    bits_per_second: int | None = None


class NoPrivateNetworkError(InputError):
    """This machine does not give this user the `PrivateNetwork` that a job asks for."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """One fresh process on some or all hosts.

    Each host gets a new scratch folder that holds `files` and an empty ``out/logs/HOST``. When the process ends,
    however it ends, what lies under ``out`` is merged into `folder`. Its stdout and stderr stream to
    ``folder/logs/HOST/output.txt`` as they come. `run_timeout` counts from the moment when every process has printed
    `joined_marker`, and `start_timeout` until then; without a marker, a process has joined once it has started.
    With `coordinated`, the launcher supplies the ``MEGASCALE_*`` and JAX coordination variables that a host lacks, and
    one failed process stops the others. So does one that prints `stop_marker`. Of very long output, only the start,
    the end and the lines that match a pattern in `keep` are stored. Without `uses_ports`, the processes open none, so
    they need no free port, and on this machine no network of their own.

    A job that prints no marker of ours has a `watch` instead, which is shown each piece of output. The job has joined
    when it says so, and is stopped when it says that the job has failed or finished. After a failure, the other
    processes get `grace` seconds for their last words.
    """

    processes: tuple[Process, ...]
    folder: Path
    start_timeout: float
    run_timeout: float
    number: int = 0
    files: Mapping[str, bytes] = field(default_factory=dict)
    joined_marker: str | None = None
    stop_marker: str | None = None
    keep: tuple[str, ...] = ()
    coordinated: bool = True
    private_network: PrivateNetwork | None = None
    uses_ports: bool = True
    watch: Callable[[Host, bytes], Sign | None] | None = None
    grace: float = 0


@dataclass(frozen=True, kw_only=True)
class HostResult:
    """How one process ended.

    `ending` is ``exited`` (by itself; `exit_code` is negative for a signal), ``stopped`` (by the launcher, after a
    timeout or another host's failure), ``lost`` (the host or its channel went away), ``busy`` (an earlier process
    would not go), ``mismatch`` (the platform's slice count is not the sweep's) or ``unstartable`` (no such program or
    folder). `detail` explains the last four.
    """

    host: Host
    ending: Literal["exited", "stopped", "lost", "busy", "mismatch", "unstartable"]
    output: Path
    exit_code: int | None = None
    joined: bool = False
    detail: str = ""
    sent_bytes: Mapping[str, int] = field(default_factory=dict)  # by NIC, while the process ran

    @property
    def ok(self) -> bool:
        return self.ending == "exited" and self.exit_code == 0


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """How a job ended. `hosts` is in the order of ending, so that a first failure precedes its echoes."""

    hosts: tuple[HostResult, ...]
    timed_out: Literal["start", "run"] | None = None

    @property
    def ok(self) -> bool:
        return self.timed_out is None and all(host.ok for host in self.hosts)


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Held hosts, by slice and then by worker, and the way to run a job on them. `local` ones are this machine."""

    hosts: tuple[Host, ...]
    run: Callable[[Job], JobResult]
    local: bool

    @property
    def machines(self) -> tuple[Host, ...]:
        """One host of each machine."""
        return self.hosts[:1] if self.local else self.hosts

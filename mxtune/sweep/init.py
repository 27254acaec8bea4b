"""A new sweep file, with comments, for a sample job or for the one in a profile or a compiled program."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from mxtune.errors import InputError
from mxtune.profiles.hlo import is_program_text, read_hlo
from mxtune.profiles.shape import JobShape
from mxtune.sweep.folding import MOST_CASES, Fold, fold_cases
from mxtune.sweep.schema import VERSION, SearchTable
from mxtune.units import GiB, KiB, MiB, format_size
from mxtune.workload import MOST_IN_FLIGHT, Case

DEFAULT_ENGINE = "simulated"  # the one engine that runs everywhere
SAMPLE = JobShape(
    slices=2,
    cases=(
        Case(name="gradients", op="all_reduce", bytes=32 * MiB, calls=4, in_flight=2),
        Case(name="activations", op="permute", bytes=8 * MiB, calls=2),
    ),
)
TO_FILL_IN = {
    "jax": "choose a launcher under [cluster] and add its table, such as [ssh] or [jobset]",
    "command": "put your job's command and its step-time pattern under [command]",
}
_MOST_LOCAL_HOSTS = 8

_CLUSTER = """\
version = {version}

[cluster]
# jax:       JAX collectives on your TPU slices, or between CPU processes as a rehearsal
# command:   your own job, timed from its output
# emulated:  libtpu's MegaScale runtime between CPU processes here; its times say nothing about TPUs
# simulated: a timing model, on any machine; it measures nothing
engine = "{engine}"
launcher = "local"          # local | ssh | jobset | ray | slurm; each but local has a table of its own
slices = {slices}
hosts_per_slice = {hosts}
# host_memory = "192GiB"    # caps premap; hosts are asked where they can be
"""
_PLATFORM = """\
platform = "tpu"            # or "cpu", to rehearse on this machine

# [ssh]                     # with launcher = "ssh"
# hosts = [["tpu-a-0"], ["tpu-b-0"]]    # one list for each slice

# [jobset]                  # with launcher = "jobset"
# image = "registry.example/train:latest"
# accelerator = "tpu-v6e-slice"
# topology = "4x4"
"""
_COMMAND = r"""
[command]                   # started afresh for each launch, in this folder, with LIBTPU_INIT_ARGS set
run = ["python3", "train.py"]
metric = 'completed step: \d+, seconds: (?P<value>[\d.]+)'    # finds a step's seconds; this one fits MaxText
skip = 3                    # first matches to drop as warm-up
"""
_REST = """
[baseline]                  # what the job runs with today; kept in every launch and in the output
flags = ""

[search]
launches = {search.launches}               # at most this many to search, the baseline's and failed ones included
confirm = {search.confirm}                # and this many to confirm, both arms together
seed = {search.seed}

# [space]                   # absent: the five flags, and host reduction on TPUs; present: these alone
# megascale_max_reduction_shard_size = {{ low = "512KiB", high = "64MiB" }}
# megascale_grpc_premap_memory_bytes = "auto"

# [timeouts]
# run = "10m"               # for one launch
"""
_CASES = """
# The objective is the sum of calls x seconds over the cases.
#   op: all_reduce | reduce_scatter | all_gather | all_to_all | permute
#   bytes: input per device; calls: per step; in_flight: how many run at once
"""


def read_shape(source: str) -> JobShape:
    """From HLO text or from profiles, whichever `source` holds. A pipe can be read only once, so is taken for HLO."""
    path = Path(source)
    if path.is_fifo() or (path.is_file() and is_program_text(path)):
        return read_hlo(path)
    from mxtune.profiles.collectives import job_shape
    from mxtune.profiles.read import read_profiles

    try:
        profiles = read_profiles([source])
    except InputError as error:
        raise InputError(f"{error}; or name one local file of compiled HLO text") from None
    return job_shape(profiles)


def draft_sweep(engine: str, shape: JobShape = SAMPLE, source: str | None = None) -> tuple[str, list[str]]:
    """The file's text, and what its reader should be told. The text repeats that in its opening comment."""
    folds = fold_cases(shape) if source else [Fold(case, (case,)) for case in shape.cases]
    hosts, remarks = shape.hosts_per_slice, [*shape.notes]
    if len(shape.cases) > MOST_CASES:
        remarks.append(
            f"Folded {len(shape.cases)} distinct collectives into {len(folds)} cases, which keep"
            f" {_kept_bytes(folds):.0%} of the bytes and all of the calls. Comments say what each stands for."
        )
    if engine == "emulated" and hosts > 1 and hosts * shape.slices > _MOST_LOCAL_HOSTS:
        remarks.append(f"The job has {hosts} hosts a slice; one a slice is emulated, as each is a process here.")
        hosts = 1
    if engine in TO_FILL_IN:
        remarks.append(f"Before you run it, {TO_FILL_IN[engine]}.")
    origin = (
        f"The cases are the DCN collectives of {source}." if source else "The cases are samples: put in your job's."
    )
    opening = ["A sweep for mxtune: `mxtune plan FILE` shows its cost, and `mxtune sweep FILE` runs it.", origin]
    parts = [
        *map(_comment, [*opening, *remarks]),
        _CLUSTER.format(version=VERSION, engine=engine, slices=shape.slices, hosts=hosts),
        {"jax": _PLATFORM, "command": _COMMAND}.get(engine, ""),
        _REST.format(search=SearchTable()),
        _CASES,
        _comment("The command engine times your job as a whole; these serve the other engines.")
        * (engine == "command"),
        *("\n" + "".join(_case_table(fold)) for fold in folds),
    ]
    return "".join(parts), remarks


def _kept_bytes(folds: Sequence[Fold]) -> float:
    kept = sum(fold.case.bytes * fold.case.calls for fold in folds)
    return kept / sum(case.bytes * case.calls for fold in folds for case in fold.members)


def _case_table(fold: Fold) -> Iterator[str]:
    case = fold.case
    if len(fold.members) > 1:
        sizes = [member.bytes for member in fold.members]
        dtypes = ", ".join(dict.fromkeys(member.dtype for member in fold.members))
        span = f"{format_size(min(sizes))} to {format_size(max(sizes))}"
        yield _comment(f"Folded from {len(sizes)} collectives of {span} ({dtypes}).")
    yield f"[[case]]\nname = {json.dumps(case.name)}\nop = {json.dumps(case.op)}\nbytes = {_exact_size(case.bytes)}\n"
    yield f"calls = {int(case.calls) if case.calls == int(case.calls) else float(f'{case.calls:.6g}')}\n"
    yield f"in_flight = {min(case.in_flight, MOST_IN_FLIGHT)}\ndtype = {json.dumps(case.dtype)}\n"


def _exact_size(size: int) -> str:
    units = (("GiB", GiB), ("MiB", MiB), ("KiB", KiB))
    return next((f'"{size // scale}{unit}"' for unit, scale in units if size % scale == 0), str(size))


def _comment(text: str) -> str:
    """Paths and names come from outside, and must not end the comment."""
    safe = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return "".join(f"# {line}\n" for line in textwrap.wrap(safe, 116, break_long_words=False, break_on_hyphens=False))

"""A new sweep file, with comments, for a sample job or for the one in a profile or a compiled program."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from mxtune.engines.kinds import ENGINES, RUNS_ANYWHERE
from mxtune.errors import InputError
from mxtune.launchers.kinds import LAUNCHERS, THIS_MACHINE
from mxtune.profiles.hlo import is_program_text, read_hlo
from mxtune.profiles.shape import JobShape
from mxtune.sweepfile.folding import MOST_CASES, Fold, fold_cases
from mxtune.sweepfile.schema import VERSION, SearchTable
from mxtune.units import GiB, KiB, MiB, format_size
from mxtune.workload import MOST_IN_FLIGHT, Case

DEFAULT_ENGINE = RUNS_ANYWHERE.name
SAMPLE = JobShape(
    slices=2,
    cases=(
        Case(name="gradients", op="all_reduce", bytes=32 * MiB, calls=4, in_flight=2),
        Case(name="activations", op="permute", bytes=8 * MiB, calls=2),
    ),
)

_CLUSTER = """\
version = {version}

[cluster]
{engines}
engine = "{engine}"
launcher = "{launcher}"          # {launchers}; each but {launcher} has a table of its own
slices = {slices}
hosts_per_slice = {hosts}
# host_memory = "192GiB"    # caps premap; hosts are asked where they can be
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
    kind = ENGINES[engine]
    hosts, remarks = shape.hosts_per_slice, [*shape.notes]
    if len(shape.cases) > MOST_CASES:
        remarks.append(
            f"Folded {len(shape.cases)} distinct collectives into {len(folds)} cases, which keep"
            f" {_kept_bytes(folds):.0%} of the bytes and all of the calls. Comments say what each stands for."
        )
    if kind.most_local_hosts and hosts > 1 and hosts * shape.slices > kind.most_local_hosts:
        remarks.append(f"The job has {hosts} hosts a slice; one a slice is emulated, as each is a process here.")
        hosts = 1
    if kind.to_fill_in:
        remarks.append(f"Before you run it, {kind.to_fill_in}.")
    origin = (
        f"The cases are the DCN collectives of {source}." if source else "The cases are samples: put in your job's."
    )
    opening = ["A sweep for mxtune: `mxtune plan FILE` shows its cost, and `mxtune sweep FILE` runs it.", origin]
    parts = [
        *map(_comment, [*opening, *remarks]),
        _CLUSTER.format(
            version=VERSION,
            engines="\n".join(f"# {each.name + ':':<10} {each.summary}" for each in ENGINES.values()),
            engine=engine,
            launcher=THIS_MACHINE.name,
            launchers=" | ".join(LAUNCHERS),
            slices=shape.slices,
            hosts=hosts,
        ),
        kind.example,
        _REST.format(search=SearchTable()),
        _CASES,
        _comment(f"The {engine} engine times your job as a whole; these serve the other engines.")
        if kind.own_job
        else "",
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

"""The functions that the package exports. The commands call these too."""

import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from mxtune.errors import InputError
from mxtune.files import write_atomic
from mxtune.findings import Diagnosis
from mxtune.flags.flagset import FlagSet, FlagValue
from mxtune.flags.parse import read_flags
from mxtune.runs.profiled import launch_flags
from mxtune.runs.record import REPORT, RESULT, SWEEP, Purpose, Run, read_run
from mxtune.runs.result import Result
from mxtune.sweepfile.file import SweepFile, load_sweep
from mxtune.units import parse_size

PathLike = str | os.PathLike[str]
Flags = str | Mapping[str, FlagValue]
Say = Callable[[str], None]


def read_result(run: PathLike) -> Result:
    """The result stored in a finished run folder."""
    return _result(read_run(Path(run)))


def run_sweep(
    sweep: PathLike, out: PathLike | None = None, *, engine: str | None = None, progress: Say | None = None
) -> Result:
    """Search and confirm, as ``mxtune sweep`` does. `progress` is given each line of progress."""
    path = Path(sweep)
    return _finish(load_sweep(path, engine), path, Path(out or default_out(path, engine)), SWEEP, progress)


def compare(
    sweep: PathLike,
    flags: Flags,
    out: PathLike | None = None,
    *,
    engine: str | None = None,
    progress: Say | None = None,
) -> Result:
    """Confirm `flags`, merged over the baseline, against the baseline, as ``mxtune compare`` does."""
    path = Path(sweep)
    file, asked = load_sweep(path, engine), _flag_set(flags)
    if not asked:
        raise InputError("there are no flags to compare; give at least one, such as --megascale_chunk_size=16777216")
    candidate = FlagSet() if file.baseline_flags.merged(asked) == file.baseline_flags else asked
    digest = hashlib.sha256(f"{asked} {file.search.confirm}".encode(errors="replace")).hexdigest()[:6]
    folder = Path(out or f"{default_out(path, engine)}-compare-{digest}")
    return _finish(file, path, folder, Purpose("compare", candidate), progress)


def diagnose_trace(*paths: PathLike, flags: Flags = "", host_memory: int | str | None = None) -> Diagnosis:
    """Diagnose profiles, or the folders above them, as ``mxtune diagnose trace`` does. The job ran with `flags`."""
    from mxtune.diagnose.trace import diagnose_paths

    if not paths:
        raise InputError("there is nothing to diagnose; name a profile, or a folder above it")
    try:
        ram = None if host_memory is None else parse_size(host_memory)
    except ValueError as error:
        raise InputError(f"host_memory: {error}") from None
    names = [os.fspath(path) for path in paths]
    return diagnose_paths(names, flags=_flag_set(flags) or launch_flags(names), ram=ram)[1]


def default_out(sweep: Path, engine: str | None) -> Path:
    return Path("runs", sweep.stem + (f"-{engine.lower()}" if engine else ""))


def _flag_set(flags: Flags) -> FlagSet:
    return read_flags(flags if isinstance(flags, str) else str(FlagSet(flags)), "flags")


def _finish(file: SweepFile, path: Path, out: Path, purpose: Purpose, progress: Say | None) -> Result:
    from mxtune.report import run_page
    from mxtune.sweep import loop

    say = progress or (lambda line: None)
    fresh = not (out / RESULT).exists()
    run = loop.run_sweep(file, path.name, out, say, purpose)
    if not (out / REPORT).exists() or fresh:
        try:
            write_atomic(out / REPORT, run_page.render(run))
        except OSError as error:
            say(f"warning: cannot write {out / REPORT}: {error.strerror}; `mxtune report -o` writes it elsewhere")
            return _result(run)
    say(f"The run is in {out}, with its report in {REPORT}.")
    return _result(run)


def _result(run: Run) -> Result:
    if run.result is None:
        raise InputError(f"{run.path} is not finished; run the same `mxtune {run.manifest.kind}` again to resume it")
    return run.result

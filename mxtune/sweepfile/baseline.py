"""The flags that the job runs with today."""

from pathlib import Path

from mxtune.errors import InputError
from mxtune.findings import Finding
from mxtune.flags.flagset import FlagSet
from mxtune.flags.parse import read_flags
from mxtune.sweepfile.schema import BaselineTable


def read_baseline(table: BaselineTable, folder: Path) -> tuple[FlagSet, tuple[Finding, ...]]:
    return _baseline(table, folder), ()


def _baseline(table: BaselineTable, folder: Path) -> FlagSet:
    if table.script is None:
        return read_flags(table.flags or "", "baseline.flags")
    from mxtune.scripts.sources import flags_from_file  # its parsers are slow to import

    try:
        return flags_from_file(folder / Path(table.script).expanduser())
    except InputError as error:
        raise ValueError(f"baseline.script: {error}") from None

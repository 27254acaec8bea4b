"""Reads a launch that mxtune did not start, from the log that it left."""

import os
from dataclasses import replace
from pathlib import Path

from mxtune.engines.command.metric import MetricError, Printed, measurement_of
from mxtune.engines.command.settings import MetricSettings
from mxtune.engines.failures import failure_in_logs
from mxtune.engines.output import plain_text
from mxtune.errors import InputError
from mxtune.profiles.logs import HostLog, read_logs
from mxtune.profiles.logs.lines import lines_of
from mxtune.profiles.text import READ_ERRORS, read_blocks
from mxtune.results import Failure, Measurement
from mxtune.units import MiB, format_size

WHOLE_JOB = "job"
LONGEST_LOG = 512 * MiB


def read_launch_log(path: Path, settings: MetricSettings) -> Measurement | Failure:
    """One launch's output, of one host or of all. Its one case is `WHOLE_JOB`, unless the metric names cases."""
    printed = Printed(_text_of(path), settings, [WHOLE_JOB])
    failure = failure_in_logs(_hosts_in(path), mid_run=bool(printed.figures))
    if failure:
        return failure
    try:
        return measurement_of({path.name: printed}, settings, list(printed.figures) or [WHOLE_JOB])
    except MetricError as error:
        return Failure(kind=error.kind, message=str(error))


def _hosts_in(path: Path) -> list[HostLog]:
    """The log reader takes a file such as ``3.log`` for its folder's host, but here that folder holds many launches."""
    hosts = read_logs([path])
    folder = Path(os.path.abspath(path)).parent
    folder_names = (str(folder), *folder.parts)
    return [replace(host, name=str(path)) if len(hosts) == 1 or host.name in folder_names else host for host in hosts]


def _text_of(path: Path) -> str:
    pieces, size = [], 0
    try:
        for piece in lines_of(read_blocks(path)):
            pieces.append(plain_text(piece.encode(errors="replace")))
            size += len(piece)
            if size > LONGEST_LOG:
                raise InputError(f"{path} holds over {format_size(LONGEST_LOG)} of text; keep only its step lines")
    except READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}; check the file, or fetch it again") from None
    return "\n".join(pieces)

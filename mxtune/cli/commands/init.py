"""``mxtune init``."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from mxtune.cli.common import say
from mxtune.errors import InputError
from mxtune.files import write_atomic


def command(
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="PROFILE_OR_HLO", help="Take the slice count and the collectives from this."),
    ] = None,
    engine: Annotated[
        str | None, typer.Option(metavar="E", help="jax, command, emulated or simulated (the default).")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="A new file to write. Default: stdout.")
    ] = None,
) -> None:
    """Write a commented sweep file, for your own job's collectives if given its profile or compiled HLO."""
    from mxtune.sweepfile.init import DEFAULT_ENGINE, SAMPLE, draft_sweep, read_shape
    from mxtune.sweepfile.schema import check_engine

    engine = DEFAULT_ENGINE if engine is None else check_engine(engine)
    if output and (output.is_dir() or (output.is_file() and output.stat().st_size)):
        raise InputError(f"{output} exists already; remove it, or name a new file")
    if source is not None and not source.strip():
        raise InputError("--from is empty; name a profile, its folder, or a file of compiled HLO text")
    text, remarks = draft_sweep(engine, read_shape(source) if source else SAMPLE, source)
    if output and str(output) != "-":
        write_atomic(output, text)
        remarks.append(f"Wrote {output}, for the {engine} engine. Next: mxtune plan {output}")
    else:
        sys.stdout.buffer.write(text.encode())  # TOML is UTF-8, whatever the terminal is
    for remark in remarks:
        say(remark)

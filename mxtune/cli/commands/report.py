from pathlib import Path
from typing import Annotated

import typer

from mxtune.cli.common import say, show
from mxtune.errors import InputError
from mxtune.files import write_atomic


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, finished or not.", show_default=False)],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="A .html or .csv file. By default, RUN/report.html."),
    ] = None,
) -> None:
    """Write a run as one offline HTML page, or as CSV."""
    from mxtune.report import run_page, spreadsheet
    from mxtune.runs.record import REPORT, read_run

    found = read_run(run)
    output = output or found.path / REPORT
    renderers = {".html": run_page.render, ".htm": run_page.render, ".csv": spreadsheet.render}
    if output.suffix.lower() not in renderers:
        raise InputError(f"-o {output}: the name gives the format; end it in .html or .csv")
    text = renderers[output.suffix.lower()](found)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(output, text)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}; name another place with -o") from None
    if found.damaged:
        say(f"warning: left out, being missing or damaged: {', '.join(found.damaged)}")
    show([str(output)])

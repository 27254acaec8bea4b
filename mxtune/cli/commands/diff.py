"""``mxtune diff``."""

from pathlib import Path
from typing import Annotated

import typer

from mxtune.cli.common import Json, show, show_json
from mxtune.cli.pages import check_page_name, write_page


def command(
    before: Annotated[
        str, typer.Argument(metavar="BEFORE", help="The earlier profile (a file, folder or URL), or bench folder.")
    ],
    after: Annotated[str, typer.Argument(metavar="AFTER", help="The later one, of the same kind.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.html", help="Also write a page.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say what changed between two profiles, or two benches."""
    from mxtune.changes import diff_paths
    from mxtune.report import trace_diff

    check_page_name(output)
    diagnosis = diff_paths(before, after)
    if output:
        write_page(output, trace_diff.render(diagnosis))
    if as_json:
        show_json(diagnosis.to_json())
    else:
        show(trace_diff.lines(diagnosis))
    if diagnosis.status == "problems":
        raise typer.Exit(1)

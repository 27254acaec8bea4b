"""``mxtune diff``."""

from pathlib import Path
from typing import Annotated

import typer

from mxtune.cli.common import Json, show, show_diagnosis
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
    from mxtune.changes import are_benches, diff_paths
    from mxtune.report import bench_diff, trace_diff

    check_page_name(output)
    diagnosis = diff_paths(before, after)
    benches = are_benches(before, after)
    if output:
        write_page(output, bench_diff.render(diagnosis) if benches else trace_diff.render(diagnosis))
    if benches or as_json:
        show_diagnosis(diagnosis, as_json, bench_diff.lines(diagnosis) if benches else ())
        return
    show(trace_diff.lines(diagnosis))
    if diagnosis.status == "problems":
        raise typer.Exit(1)

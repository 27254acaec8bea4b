"""The ``-o FILE.html`` of commands that can also write a page."""

from pathlib import Path

from mxtune.cli.common import say
from mxtune.errors import InputError


def check_page_name(output: Path | None) -> None:
    """Before the work, so that none is lost."""
    if output and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"-o {output}: the page is HTML; name a file that ends in .html")


def write_page(output: Path, page: str) -> None:
    from mxtune.files import write_atomic

    output.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(output, page)
    say(f"Wrote {output}")

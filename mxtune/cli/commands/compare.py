from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from mxtune.cli.common import Json, say
from mxtune.cli.running import Engine, Out, interruptible, show_result
from mxtune.errors import InputError

_LOGS = "The {}'s logs, one file a launch: a folder, a file or a quoted pattern. It may be repeated."


def command(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="SWEEP", help="One sweep file; none with logs.", show_default=False)
    ] = None,
    flags: Annotated[
        str | None, typer.Option(metavar="STRING", help="The candidate's flags, to merge over the baseline.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable of the candidate's. It may be repeated.")
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The candidate's interpreter, such as one with a newer libtpu.")
    ] = None,
    fail_if_slower: Annotated[
        str | None,
        typer.Option(metavar="3%", help="Exit 1 if a loss beyond this share is shown, or the candidate fails."),
    ] = None,
    out: Out = None,
    engine: Engine = None,
    baseline_logs: Annotated[list[str] | None, typer.Option(metavar="PATH", help=_LOGS.format("baseline"))] = None,
    candidate_logs: Annotated[list[str] | None, typer.Option(metavar="PATH", help=_LOGS.format("candidate"))] = None,
    framework: Annotated[
        str | None, typer.Option(metavar="F", help="For logs: the trainer that wrote them, such as maxtext.")
    ] = None,
    metric: Annotated[str | None, typer.Option(metavar="REGEX", help="For logs: finds a step's time.")] = None,
    unit: Annotated[
        str | None, typer.Option(metavar="U", help="For logs: the metric's unit, of s, ms, us and per_second.")
    ] = None,
    skip: Annotated[int | None, typer.Option(metavar="N", help="For logs: first steps to drop as warm-up.")] = None,
    as_json: Json = False,
) -> None:
    """Compare a candidate with the baseline, in fresh launches or from the logs of your own."""
    from mxtune import api

    sweep = files[0] if files else None
    if baseline_logs or candidate_logs:
        if sweep:
            raise InputError(
                f"{sweep} follows no option: logs need no SWEEP, and each option takes one path; name a folder, or put"
                " a pattern in quotes"
            )
        launching = {"--flags": flags, "--env": env, "--python": python, "--out": out, "--engine": engine}
        _refuse(launching, "logs are only read, and nothing is launched")
        result = api.compare_logs(
            baseline_logs or [],
            candidate_logs or [],
            framework=framework,
            metric=metric,
            unit=unit,
            skip=skip,
            fail_if_slower=fail_if_slower,
        )
    elif sweep is None:
        raise InputError("there is nothing to compare; give a SWEEP file, or --baseline-logs and --candidate-logs")
    elif files and len(files) > 1:
        raise InputError("there is more than one SWEEP; put a --flags string in quotes, and repeat --env for each")
    else:
        reading = {"--framework": framework, "--metric": metric, "--unit": unit, "--skip": skip}
        _refuse(reading, "it is for logs, and a sweep file sets it under [command]")
        with interruptible():
            result = api.compare(
                sweep,
                flags or "",
                out,
                engine=engine,
                progress=say,
                env=_variables(env or []),
                python=python,
                fail_if_slower=fail_if_slower,
            )
    show_result(result, sweep, as_json)
    if result.gate and result.gate.outcome == "failed":
        raise typer.Exit(1)


def _refuse(options: Mapping[str, object], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name} cannot be used here: {reason}; leave it out")


def _variables(pairs: list[str]) -> dict[str, str]:
    variables: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise InputError("--env needs a name and a value; write --env NAME=VALUE")
        if variables.setdefault(name.strip(), value) != value:
            raise InputError(f"--env sets {name} twice; give it once")
    return variables

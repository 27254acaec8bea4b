"""A run as one offline HTML page."""

import shlex

from mxtune.diagnose.host import in_brief
from mxtune.report import run_figures, wording
from mxtune.report.page import fill
from mxtune.report.summary import case_table
from mxtune.runs.record import Run
from mxtune.sweep.conclude import case_results, findings
from mxtune.sweep.progress import describe_changes


def render(run: Run) -> str:
    result = run.result
    cases = result.cases if result else case_results(run)
    shown = list(result.findings if result else findings(run))
    plots = (
        run_figures.confirmation(run),
        run_figures.progress(run),
        run_figures.bandwidth(cases),
        run_figures.first_calls(cases),
    )
    effects, cases_left_out = run_figures.flag_effects(run, cases)
    return fill(
        "run.html",
        run=run,
        result=result,
        wording=wording,
        describe_changes=describe_changes,
        quote=shlex.quote,
        table=case_table(cases),
        plots=[plot for plot in plots if plot],
        effects=effects,
        cases_left_out=cases_left_out,
        findings=shown,
        host_findings=in_brief([finding for finding in run.manifest.host_findings if finding not in shown]),
        failed=[launch for launch in run.launches if launch.failure],
    )

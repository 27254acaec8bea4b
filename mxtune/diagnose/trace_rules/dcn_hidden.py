"""Whether the device ever waits for the DCN, by XProf's slack and stall."""

from collections.abc import Iterator

from mxtune.diagnose.trace_rules.job import Profiled
from mxtune.findings import Finding

_MOST_OF_A_STEP = 0.02
_MOST_OF_THE_CALLS = 0.05  # where the profile shows no steps


def dcn_hidden(job: Profiled) -> Iterator[Finding]:
    if not job.slack or not job.slack.rows:
        return
    host, rows = job.slack.host, job.slack.rows
    stall, observed = (
        sum(row.stall_seconds * row.count for row in rows),
        sum(row.observed_seconds * row.count for row in rows),
    )
    per_step = stall / max(host.steps, 1)
    small = (
        per_step < _MOST_OF_A_STEP * host.step_seconds if host.step_seconds else stall < _MOST_OF_THE_CALLS * observed
    )
    if small:
        how = "is hidden behind compute" if stall < observed / 2 else "is little used"
        yield Finding(
            rule="dcn-hidden",
            severity="note",
            where=host.name,
            message=f"The DCN {how}: by XProf, the device waits for it {job.cost(per_step, [host])}."
            " No MegaScale flag can gain more than that, so tuning cannot pay.",
            evidence={"stall_seconds": stall, "observed_seconds": observed, "seconds_per_step": per_step},
        )

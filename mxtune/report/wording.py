"""Sentences that the terminal, the pages and `emit` share."""

from typing import TYPE_CHECKING

from mxtune.results import Gain, MeasuredOn, Runtime

if TYPE_CHECKING:  # pydantic is slow to import, and `diagnose trace` does not need it
    from mxtune.runs.result import Result

MEASURED_ON: dict[MeasuredOn, str] = {
    "tpu": "Measured on TPUs.",
    "command": "Timed from your own command's output, so it holds for whatever that ran on: mxtune cannot tell if"
    " that was TPUs.",
    "emulation": "Not measured on TPUs: this is an emulation, with real bytes between CPU processes.",
    "simulation": "Not measured on TPUs: this is a simulation, and its times are a model's estimates.",
    "cpu": "Not measured on TPUs: this is a rehearsal with JAX on CPUs, where no libtpu flag acts.",
}
_RUNTIMES: dict[Runtime, str] = {
    "open": "It ran on mxtune's open runtime, which follows what is known of libtpu's.",
    "libtpu": "It ran on libtpu's MegaScale runtime.",
}

NOT_STEP_TIME = (
    "This gain is in collective time, not step time: a job that hides its DCN traffic behind compute gains less."
)


def measured_on_sentence(measured_on: MeasuredOn, runtime: Runtime | None) -> str:
    """What the times are of. An emulation names its runtime, where that is known."""
    sentence = MEASURED_ON[measured_on]
    return f"{sentence} {_RUNTIMES[runtime]}" if runtime else sentence


def percent(share: float) -> str:
    return f"{share:.1%}".replace("-0.0%", "0.0%")


def interval(gain: Gain) -> str:
    return f"{percent(gain.low)} to {percent(gain.high)}"


def verdict_sentence(result: "Result") -> str:
    """The verdict, in one sentence."""
    gain, launches = result.gain, result.launches.confirm
    time = "the job's time" if result.measured_on == "command" else "collective time"
    if not result.candidate:
        return "Keep your flags: no change to them is worth confirming."
    if not launches:
        return "Inconclusive: the candidate was not confirmed, so no gain is claimed."
    if gain is None:
        if result.verdict == "keep":
            return "Keep your flags: the candidate failed in the confirmation."
        return f"Inconclusive: {launches} confirming launches are too few for an interval{_more(result)}."
    saving = f"{percent(gain.estimate)} of {time} (95% interval {interval(gain)}, from {launches} fresh launches)"
    if result.verdict == "faster":
        return f"Faster: the new flags save {saving}."
    if result.verdict == "keep":
        return f"Keep your flags: the candidate shows no gain worth having, saving {saving}."
    return f"Inconclusive: the candidate may save {saving}{_more(result)}."


def _more(result: "Result") -> str:
    return f"; about {result.more_launches} more would settle it" if result.more_launches else ""


def slower_sentence(result: "Result") -> str | None:
    slower = [case.name for case in result.cases if case.slower]
    return f"The candidate makes {', '.join(slower)} slower." if slower else None

"""The gate: may a candidate ship, if it may cost at most so much more time?"""

import math
from dataclasses import dataclass
from typing import Literal

from mxtune.results import Gain

Outcome = Literal["passed", "failed", "undecided"]


@dataclass(frozen=True, kw_only=True)
class Gate:
    """`limit` is the loss allowed, as a share of the baseline's time."""

    limit: float
    outcome: Outcome


def parse_limit(value: str | float) -> float:
    """``3%`` or 0.03. A bare 3 is refused, since it could mean either 3% or four times the time."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"{text!r} is not a share of the baseline's time; write one such as 3%")
    if text.endswith("%"):
        return number / 100
    if number >= 1:
        raise ValueError(f"{text} has no unit; write {text}% if you mean per cent")
    return number


def outcome_of(limit: float, gain: Gain | None, *, slower: bool, trusted: bool) -> Outcome:
    """It fails if the whole interval lies beyond the limit, and passes if none of it does."""
    if gain and slower and gain.high < -limit:
        return "failed"
    if gain and trusted and gain.low > -limit:
        return "passed"
    return "undecided"

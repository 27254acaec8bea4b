"""The ``[simulated]`` table."""

from typing import Annotated

from pydantic import Field

from mxtune.engines.simulated.presets import PRESETS
from mxtune.tables import Table, one_of

MOST_SLICES = 256


class SimulatedSettings(Table):
    """`noise` scales every random and cold-start effect: 1 is as on real slices, and 0 gives the model's own times.

    `slow_hosts` gives hosts, named as ``slice3-host5``, their share of the full speed.
    """

    preset: Annotated[str, one_of(PRESETS)] = "v6e"
    noise: Annotated[float, Field(ge=0, le=10, strict=True)] = 1.0
    slow_hosts: dict[str, Annotated[float, Field(ge=0.001, le=1)]] | None = None

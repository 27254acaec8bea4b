"""The sweep file's ``[ray]`` table."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from mxtune.launchers.settings import SliceSettings, Word


class RaySettings(SliceSettings):
    address: Word | None = None
    resources: dict[Word, Annotated[float, Field(gt=0, strict=True, allow_inf_nan=False)]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _whole_hosts(self) -> Self:
        if self.accelerator and "TPU" in self.resources:
            raise ValueError("resources names TPU, but accelerator and topology already take every chip; remove it")
        return self

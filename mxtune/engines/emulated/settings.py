"""The ``[emulated]`` table."""

from mxtune.tables import Rate, Table


class EmulatedSettings(Table):
    """``[emulated]``. `link_rate` is in bits per second."""

    link_rate: Rate | None = None

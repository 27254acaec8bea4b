"""The variables that hand libtpu its flags, and bring its log back."""

from mxtune.flags.flagset import FlagSet
from mxtune.flags.table import VARIABLE
from mxtune.jobs import SCRATCH


def libtpu_env(flags: FlagSet) -> dict[str, str]:
    """The log is streamed, since a host may vanish with its files. libtpu's own log files are not brought back.

    The flags replace any that a host has, even when there are none: a launch runs with what its record says.
    """
    return {VARIABLE: str(flags), "TPU_STDERR_LOG_LEVEL": "0", "TPU_LOG_DIR": SCRATCH}

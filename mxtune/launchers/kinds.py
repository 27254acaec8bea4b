"""The launchers that a sweep file may name."""

from typing import Any

from mxtune.launchers.base import LauncherKind
from mxtune.launchers.jobset.launcher import JOBSET
from mxtune.launchers.local import LOCAL
from mxtune.launchers.ray.launcher import RAY
from mxtune.launchers.slurm import SLURM
from mxtune.launchers.ssh import SSH

_KINDS: tuple[LauncherKind[Any], ...] = (LOCAL, SSH, JOBSET, RAY, SLURM)
LAUNCHERS = {kind.name: kind for kind in _KINDS}
THIS_MACHINE = LOCAL

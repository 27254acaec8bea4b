"""The old path of `mxtune.diagnose.host.profiled_snapshot`."""

from mxtune.diagnose.host import profiled_snapshot

__all__ = ["profiled_snapshot"]

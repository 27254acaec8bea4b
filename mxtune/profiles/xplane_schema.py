"""The old path of `mxtune.profiles.xplane.schema`."""

from mxtune.profiles.xplane.schema import XEvent, XLine, XPlane, XSpace, declare

__all__ = ["XEvent", "XLine", "XPlane", "XSpace", "declare"]

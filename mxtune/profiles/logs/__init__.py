"""libtpu's logs: text becomes lines, lines become clues, and each host's clues become its starts of libtpu."""

from mxtune.profiles.logs.hosts import HostLog, read_logs
from mxtune.profiles.logs.starts import Start

__all__ = ["HostLog", "Start", "read_logs"]

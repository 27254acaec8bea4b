"""libtpu's logs: text becomes lines, lines become clues, and each host's clues become its starts and its troubles."""

from mxtune.profiles.logs.digests import Culprit
from mxtune.profiles.logs.hosts import HostLog, read_logs
from mxtune.profiles.logs.starts import Start
from mxtune.profiles.logs.troubles import Trouble

__all__ = ["Culprit", "HostLog", "Start", "Trouble", "read_logs"]

"""What changed between two runs of a job."""

from mxtune.changes.profiles import diff_profiles
from mxtune.findings import Diagnosis

__all__ = ["diff_paths"]


def diff_paths(before: str, after: str) -> Diagnosis:
    """Of two profiles."""
    return diff_profiles(before, after)

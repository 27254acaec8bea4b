"""The sweep file's ``[job]`` table: the real job, whose time a gain would save."""

from mxtune.tables import Count, Duration, Table


class JobTable(Table):
    step: Duration | None = None
    exposed: Duration | None = None
    chips: Count | None = None
    remaining: Duration | None = None

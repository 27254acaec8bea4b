"""Launchers: how hosts are held, run on and let go.

`local`, `ssh`, `slurm`, `jobset` and `ray` each get hosts and open a pipe to a Python on every one. The rest is shared:
`channels` is the driver's end of those pipes, and `supervisor` the hosts'.
"""

"""The open runtime: MegaScale's way of moving a collective, on numpy and grpcio.

`plan` turns a collective and the flags into actions. `executor` runs them, with buffers from `pool`, over `transport`.
`log` and `recorder` tell of it in libtpu's forms, and `runtime` puts the parts together.
"""

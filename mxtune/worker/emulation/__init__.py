"""The emulation's side of the worker: real bytes between CPU processes."""

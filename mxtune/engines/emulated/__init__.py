"""The `emulated` engine: real bytes between CPU processes."""

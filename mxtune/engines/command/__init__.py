"""The `command` engine: the user's own job, timed from its output."""

"""The run folder: its records, and resuming from them."""

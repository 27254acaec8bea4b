"""libtpu's flags: the table, parsing and emitting."""

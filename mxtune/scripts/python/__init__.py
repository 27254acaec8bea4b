"""Follows a Python file over its syntax tree. No code of the file is ever run."""

"""Follows a shell script: tree-sitter gives its structure, and this package gives the meaning."""

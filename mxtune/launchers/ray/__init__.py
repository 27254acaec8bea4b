"""The `ray` launcher."""

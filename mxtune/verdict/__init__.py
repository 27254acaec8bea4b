"""From the launches of two arms to a verdict."""

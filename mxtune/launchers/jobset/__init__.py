"""The `jobset` launcher, for GKE."""

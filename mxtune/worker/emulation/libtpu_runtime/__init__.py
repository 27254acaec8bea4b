"""libtpu's own MegaScale runtime, driven through PJRT's public C interface."""

"""XProf's ``.xplane.pb`` format: an XSpace holds planes, which hold lines (threads), which hold events."""

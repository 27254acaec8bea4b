"""The driver's end of the pipes to hosts, which every launcher shares. Start at launcher.py."""

"""What runs on hosts, on Python 3.10 or later.

It is sent to them as one file, so it imports only itself, the few modules that `engines.bundle` lists, and the
libraries of its backend.
"""

"""What runs on each host for as long as it is held.

These modules travel over the channel as text, so they use only the standard library of Python 3.9, each other
and `mxtune.masking`.
"""
